"""Runs steps in order, several at a time, until they are done or the check has to end."""

from __future__ import annotations

import signal
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from . import cases, outcomes
from .process import GRACE, Process
from .report import Report, say, step_line
from .steps import UNFINISHED, Kind, Result, Verdict

POLL_SECONDS, SAVE_SECONDS = 0.05, 0.5


@dataclass
class _Running:
    result: Result
    process: Process
    case_log: Path
    stopped_as: tuple[Verdict, str] | None = None

    def stop(self, verdict: Verdict, note: str) -> None:
        self.stopped_as = self.stopped_as or (verdict, note)
        self.process.stop()

    def refresh(self) -> None:
        self.result.seconds = time.monotonic() - self.process.started
        self.result.output = self.process.output()
        cause = self.stopped_as[1] if self.stopped_as else "still running at the last update"
        states = cases.read(self.case_log)
        current = (f"in {name}" for name in cases.having(states, cases.RUNNING))
        self.result.note = ", ".join(filter(None, (cause, cases.summary(states), *current)))


class Runner:
    """Fills in a report's results. It takes over SIGINT, SIGTERM and SIGHUP."""

    def __init__(self, report: Report, folder: Path, seconds: float) -> None:
        self.report, self.folder = report, folder
        self.stop_reason = ""
        self._stop_at = time.monotonic() + seconds - sum(GRACE.values())
        self._running: list[_Running] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: object) -> None:
        self.stop_reason = self.stop_reason or f"stopped by {signal.Signals(number).name}"

    def run(self, jobs: int, variables: Mapping[str, str], count: int | None = None) -> None:
        """Runs the steps that have not been reached, or those among the first `count`."""
        saved_at = 0.0
        try:
            while True:
                if time.monotonic() >= self._stop_at:
                    self.stop_reason = self.stop_reason or "stopped by the deadline"
                has_changed = False
                for each in list(self._running):
                    has_changed |= self._has_ended(each)
                while (result := self._next(jobs, count)) is not None:
                    self._start(result, variables)
                    has_changed = True
                if has_changed or time.monotonic() >= saved_at + SAVE_SECONDS:
                    for each in self._running:
                        each.refresh()
                    self.report.save()
                    saved_at = time.monotonic()
                if not self._running:
                    return
                time.sleep(POLL_SECONDS)
        finally:
            for each in self._running:
                each.process.close()

    def _next(self, jobs: int, count: int | None) -> Result | None:
        """Returns the first step that is waiting, if it may start now."""
        waiting = (r for r in self.report.results[:count] if r.verdict is Verdict.NOT_REACHED)
        if self.stop_reason or (result := next(waiting, None)) is None:
            return None
        if result.step.skip_reason:
            return result
        others = [each.result.step for each in self._running]
        is_timing = any(step.kind is Kind.TIMING for step in (result.step, *others))
        is_early = any(step.title in result.step.needs for step in others)
        return None if len(others) >= (1 if is_timing else jobs) or is_early else result

    def _start(self, result: Result, variables: Mapping[str, str]) -> None:
        step = result.step
        passed = {each.step.title for each in self.report.results if each.verdict is Verdict.OK}
        unmet = [title for title in step.needs if title not in passed]
        if step.skip_reason or unmet:
            result.verdict = Verdict.SKIPPED
            result.note = step.skip_reason or f'it needs "{unmet[0]}"'
            say(step_line(result))
            return
        logs = Path(tempfile.mkdtemp(prefix="step-", dir=self.folder))
        # pytest deletes old temporary folders, and steps that run side by side must not share them.
        own = {cases.LOG_VARIABLE: str(logs / "cases"), "PYTEST_DEBUG_TEMPROOT": str(logs)}
        variables = {**variables, **step.variables, **own}
        process = Process(step.command, self.folder, variables, logs / "output")
        result.verdict = Verdict.CUT_SHORT
        self._running.append(_Running(result, process, logs / "cases"))

    def _has_ended(self, running: _Running) -> bool:
        result, step = running.result, running.result.step
        if (status := running.process.poll()) is None:
            if self.stop_reason:
                running.stop(Verdict.CUT_SHORT, self.stop_reason)
            elif time.monotonic() >= running.process.started + step.seconds:
                running.stop(Verdict.TIMED_OUT, f"its limit is {step.seconds:g} s")
            return False
        running.process.close()
        self._running.remove(running)
        running.refresh()
        states = cases.read(running.case_log)
        if not running.stopped_as:
            result.verdict, result.note = outcomes.judge(step, status, result.output, states)
        else:  # A case that has failed stays a failure, however the step ends.
            has_failed = cases.having(states, cases.FAILED)
            result.verdict = Verdict.FAILED if has_failed else running.stopped_as[0]
        if result.verdict is Verdict.FAILED:
            self._insert_after(result, [*map(Result, outcomes.follow_ups(step, states))])
        say(step_line(result))
        return True

    def _insert_after(self, origin: Result, added: list[Result]) -> None:
        results = self.report.results
        place = results.index(origin) + 1
        # A benchmark's repeat must not delay the benchmarks that come straight after it.
        while (
            origin.step.kind is Kind.TIMING
            and place < len(results)
            and results[place].step.kind is Kind.TIMING
            and results[place].verdict in UNFINISHED
        ):
            place += 1
        results[place:place] = added
