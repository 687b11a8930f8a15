"""The records of the check: a planned step, and what came of it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field


class Verdict(enum.Enum):
    OK = "ok"
    MISSED = "MISSED"  # correct results, but slower than a target
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"  # by the step's own limit
    SKIPPED = "skipped"
    CUT_SHORT = "cut short"  # by the end of the whole check
    NOT_REACHED = "not reached"


FAILURES = (Verdict.FAILED, Verdict.TIMED_OUT)
UNFINISHED = (Verdict.CUT_SHORT, Verdict.NOT_REACHED)


class Kind(enum.Enum):
    COMMAND = enum.auto()
    KERNEL = enum.auto()  # pytest, on the few cases that give a kernel its verdict
    TESTS = enum.auto()  # pytest, on a whole file
    SANITIZER = enum.auto()  # pytest, under compute-sanitizer
    TIMING = enum.auto()  # a benchmark, which has the machine to itself


@dataclass(frozen=True)
class Step:
    part: str
    name: str
    seconds: float  # its time limit
    command: tuple[str, ...]
    kind: Kind = Kind.COMMAND
    variables: Mapping[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # titles of earlier steps that must have passed
    kernels: tuple[str, ...] = ()  # the kernels whose line in the report shows this step
    skip_reason: str = ""
    number: int = 0  # its place in the whole plan; a follow-up shares it with its origin

    @property
    def title(self) -> str:
        return f"{self.part}: {self.name}"


@dataclass(eq=False)
class Result:
    """A step's state, which is always what the report should say if the check died now."""

    step: Step
    verdict: Verdict = Verdict.NOT_REACHED
    note: str = ""
    seconds: float = 0
    output: str = ""
