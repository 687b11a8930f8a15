"""The log in which the pytest plugin tells the runner what became of each test case."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path

LOG_VARIABLE = "GPU_CHECK_CASE_LOG"  # the log's path
ONLY_VARIABLE = "GPU_CHECK_ONLY_CASES"  # a JSON list of the pytest ids to run

NOT_RUN, RUNNING, PASSED, FAILED, SKIPPED = "not run", "unfinished", "passed", "failed", "skipped"

Cases = dict[str, str]  # states by pytest id, in the order of the run


def append(log: Path, changes: Cases) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(json.dumps(changes) + "\n")


def read(log: Path) -> Cases:
    cases: Cases = {}
    if log.exists():
        for line in log.read_text(encoding="utf-8").split("\n")[:-1]:  # The last may be partial.
            cases.update(json.loads(line))
    return cases


def having(cases: Cases, *states: str) -> list[str]:
    return [name for name, state in cases.items() if state in states]


def summary(cases: Cases) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(cases.values()).items())
