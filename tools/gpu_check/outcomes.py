"""Decides the verdict of a step that has ended, and which steps should follow a failure."""

from __future__ import annotations

import json
import signal
from dataclasses import replace

from bench.verdicts import MISSED_STATUS

from . import cases
from .cases import Cases
from .steps import Kind, Step, Verdict

NO_TESTS_STATUS = 5  # pytest's
BLOCKING = "CUDA_LAUNCH_BLOCKING"
REPEAT_SECONDS, REPEATED_CASES, RESTARTS = 60, 5, 2
_RESTARTED = ", remaining cases"


def judge(step: Step, status: int, output: str, states: Cases) -> tuple[Verdict, str]:
    """Returns the verdict, and a note that explains it."""
    counts = cases.summary(states)
    if step.kind is Kind.TIMING and status == MISSED_STATUS:
        return Verdict.MISSED, "the results are correct, but a speed target is missed"
    if step.kind is Kind.SANITIZER and "Device not supported" in output:
        return Verdict.SKIPPED, "compute-sanitizer does not support this device"
    if step.kind is Kind.TESTS and status == NO_TESTS_STATUS:
        return Verdict.SKIPPED, "it has no CUDA cases"
    if status == 0:
        ran_nothing = states and not cases.having(states, cases.PASSED)
        return Verdict.SKIPPED if ran_nothing else Verdict.OK, counts
    names = {128 + each: each.name for each in signal.Signals}
    cause = f"killed by {names[status]}" if status in names else f"exit status {status}"
    return Verdict.FAILED, ", ".join(filter(None, (cause, counts)))


def _limited_to(step: Step, names: list[str]) -> dict[str, str]:
    return {**step.variables, cases.ONLY_VARIABLE: json.dumps(names)}


def follow_ups(step: Step, states: Cases) -> list[Step]:
    """Returns the steps that find out more after `step` has failed.

    With blocking launches, a kernel's fault is raised by the call that launched it. Cases that
    the failure kept from running get a new process.
    """
    if step.kind in (Kind.COMMAND, Kind.SANITIZER) or BLOCKING in step.variables:
        return []
    found = []
    failed = cases.having(states, cases.FAILED, cases.RUNNING)[:REPEATED_CASES]
    if failed or step.kind is Kind.TIMING:
        repeat = replace(
            step,
            name=f"{step.name}, repeated with {BLOCKING}=1",
            seconds=min(step.seconds, REPEAT_SECONDS),
            variables={**(_limited_to(step, failed) if failed else step.variables), BLOCKING: "1"},
            kernels=(),
        )
        found.append(repeat)
    remaining = cases.having(states, cases.NOT_RUN)
    if step.kind is Kind.TESTS and failed and remaining and step.name.count(_RESTARTED) < RESTARTS:
        variables = _limited_to(step, remaining)
        found.append(replace(step, name=step.name + _RESTARTED, variables=variables))
    return found
