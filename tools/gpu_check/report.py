"""Formats the report, and replaces its file atomically so that it is whole at every moment."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from .kernels import KERNELS
from .steps import FAILURES, UNFINISHED, Kind, Result, Verdict

FAILED_STATUS, UNFINISHED_STATUS, MISSED_STATUS = 1, 3, 4
SANITIZERS = ("memcheck", "racecheck")


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal or the pipe may be gone.
        print(text, flush=True)


def step_line(result: Result) -> str:
    step, note = result.step, f" ({result.note})" if result.note else ""
    return f"{step.number:3}  {result.verdict.value:11}{result.seconds:4.0f} s  {step.title}{note}"


def as_ranges(numbers: Iterable[int]) -> str:
    """Writes numbers as `--steps` takes them, such as 3,7-9."""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


@dataclass
class Report:
    path: Path
    results: list[Result]
    program: str = "gpu-check.zip"
    machine: str = "not known yet"
    is_rehearsal: bool = False
    ending: str = "still running, or killed with no chance to say so"

    def status(self) -> int:
        verdicts = {each.verdict for each in self.results}
        if verdicts.intersection(FAILURES):
            return FAILED_STATUS
        if verdicts.intersection(UNFINISHED):
            return UNFINISHED_STATUS
        return MISSED_STATUS if Verdict.MISSED in verdicts else 0

    def _heading(self) -> Iterator[str]:
        yield "REHEARSAL on the CPU: torch finds no GPU" if self.is_rehearsal else "GPU check"
        yield f"Machine: {self.machine}"
        yield f"State: {self.ending}"
        counts = Counter(each.verdict for each in self.results)
        yield "Steps: " + ", ".join(f"{counts[v]} {v.value}" for v in Verdict if counts[v])
        if rest := as_ranges(r.step.number for r in self.results if r.verdict in UNFINISHED):
            match = re.fullmatch(r"(.*)-(\d+)", self.path.stem)
            stem = f"{match[1]}-{int(match[2]) + 1}" if match else f"{self.path.stem}-2"
            arguments = [self.program, "--steps", rest, "--report", str(self.path.with_stem(stem))]
            yield f"To continue: python3 {shlex.join(arguments)}"

    def _kernel_line(self, kernel: str) -> str:
        results = [each for each in self.results if kernel in each.step.kernels]
        columns = [
            [each for each in results if each.step.kind is Kind.KERNEL],
            *([each for each in results if each.step.name == tool] for tool in SANITIZERS),
        ]
        cells = [f"{c[0].verdict.value} ({c[0].step.number})" if c else "-" for c in columns]
        group = KERNELS[kernel]
        case = group.portable_case if self.is_rehearsal else group.case
        if self.is_rehearsal:  # The case ran our CPU kernels.
            cells[0] = cells[0].replace(Verdict.OK.value, "rehearsed")
        return f"{kernel:24}{''.join(f'{cell:18}' for cell in cells)}{case.file}::{case.function}"

    def summary(self) -> str:
        names = "".join(f"{name:18}" for name in ("result (step)", *SANITIZERS))
        lines = [*self._heading(), "", f"{'kernel':24}{names}case"]
        lines += map(self._kernel_line, KERNELS)
        return "\n".join(lines)

    def outputs(self, *kinds: Kind) -> str:
        chosen = (each for each in self.results if each.output and each.step.kind in kinds)
        return "".join(f"\n== {each.step.title}\n{each.output.rstrip()}\n" for each in chosen)

    def write(self) -> None:
        steps = "\n".join(map(step_line, self.results))
        partial = self.path.with_name(f"{self.path.name}.part")
        text = f"{self.summary()}\n\n{steps}\n{self.outputs(*Kind)}"
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(self.path)

    def save(self) -> None:
        """Writes the report if it can. A full disk must not end the run."""
        try:
            self.write()
        except OSError as error:
            say(f"Cannot update the report: {error}")
