"""The check's pytest plugin. It selects cases, logs their states and prints failures at once."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from . import cases


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--select", action="append", help="run the ids that match this expression")
    parser.addoption("--first", action="store_true", help="run one case for each --select")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Recorder(config))


def wait_for_gpu() -> None:
    """Raises the error of any kernel that has been launched, since launches are asynchronous."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.log = Path(os.environ[cases.LOG_VARIABLE])
        self.failed: set[str] = set()

    def show(self, heading: str, text: object) -> None:
        self.config.get_terminal_writer().write(f"\n--- {heading}\n{text}\n", flush=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if patterns := self.config.getoption("select"):
            limit = 1 if self.config.getoption("first") else None
            matches = ([item for item in items if re.search(p, item.nodeid)] for p in patterns)
            items[:] = list(dict.fromkeys(item for found in matches for item in found[:limit]))
        if only := os.environ.get(cases.ONLY_VARIABLE):
            wanted = set(json.loads(only))
            items[:] = [item for item in items if item.nodeid in wanted]
        cases.append(self.log, {item.nodeid: cases.NOT_RUN for item in items})

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.show(f"cannot collect {report.nodeid}", report.longreprtext)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        cases.append(self.log, {item.nodeid: cases.RUNNING})
        result = yield
        if item.nodeid in self.failed:
            try:
                wait_for_gpu()
            except RuntimeError:  # After a bad address, every later CUDA call fails too.
                item.session.shouldfail = "the CUDA context is lost"
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        yield
        wait_for_gpu()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self.failed.add(report.nodeid)
            self.show(f"failed in {report.when}: {report.nodeid}", report.longreprtext)
            for heading, text in report.sections:
                self.show(heading, text)
        elif report.skipped:
            self.show(f"skipped: {report.nodeid}", report.longreprtext)
        if report.when == "call" or not report.passed:
            cases.append(self.log, {report.nodeid: report.outcome})

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if excinfo.type is KeyboardInterrupt:  # pytest itself prints only the last frame.
            self.show("interrupted", excinfo.getrepr(style="native"))
