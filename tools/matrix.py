"""Installs the wheels in real environments, checks them, and writes the docs' table of that."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import conda, every_release, wheels, wine
from .environment import run
from .matrix_results import (
    FOLDER,
    NOT_RUN,
    PYTEST,
    Outcomes,
    end_if_failed,
    kept,
    markdown_table,
    outcomes,
    verdict,
    write_page,
)
from .matrix_rows import CHECKS, ROWS, Row
from .paths import BUILD, ROOT
from .targets import LINUX, WINDOWS


def _wheel(row: Row) -> Path:
    return wheels.deepspeed_wheel(WINDOWS if row.system == "Wine" else LINUX, row.deepspeed)


class _Environment:
    """A Python from conda-forge, into which one row after another is installed."""

    def __init__(self, first: Row, folder: Path) -> None:
        self._is_wine, self._deepspeed = first.system == "Wine", ""
        self._home = folder / "python"
        if self._is_wine:
            self._python = wine.install_python(first.python, self._home)
        else:
            self._python = conda.install_python(first.python, self._home)

    def _module(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        if self._is_wine:
            return wine.call(self._python, "-m", *arguments, home=self._home)
        return subprocess.run(
            [self._python, "-m", *arguments],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )

    def install(self, row: Row) -> None:
        """Installs the row's pins and our wheel, whose requirements bring the rest."""
        wheel = [] if row.deepspeed == self._deepspeed else [_wheel(row)]
        where = wine.uv_target(row.python, self._home) if self._is_wine else ("-p", self._python)
        uv = (sys.executable, "-m", "uv", "pip", "install", "-q")
        run(*uv, *where, *row.requirements, *wheel)
        if wheel and self._is_wine:  # Only Windows' pip makes the commands.
            again = ("pip", "install", "--force-reinstall", "--no-deps")
            self._module(*again, wine.windows_path(wheel[0])).check_returncode()
        self._deepspeed = row.deepspeed

    def check(self, row: Row) -> Outcomes:
        report = self._home.with_name(f"{row.name}.xml")
        tests = [test for tests in row.checks.values() for test in tests]
        result = self._module(
            *(*PYTEST, "-m", "not cuda"),
            f"--junitxml={wine.windows_path(report) if self._is_wine else report}",
            *tests,
        )
        (FOLDER / f"{row.name}.log").write_text(result.stdout, encoding="utf-8")
        if result.returncode:
            print(result.stdout[-6000:])
        return outcomes(row.checks, report.read_bytes() if report.exists() else b"<none/>")


def try_in_turn(rows: list[Row]) -> dict[str, Outcomes]:
    """Checks rows that have the same system and Python, in one temporary environment."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    results = {}
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        environment = _Environment(rows[0], Path(folder))
        for row in rows:
            start = time.monotonic()
            environment.install(row)
            results[row.name] = found = environment.check(row)
            print(f"{row.name}: {verdict(found)} ({time.monotonic() - start:.0f} s)", flush=True)
    return results


def table(results: dict[str, Outcomes]) -> str:
    newest_first, lines = [release.version for release in wheels.RELEASES], []
    for row in sorted(ROWS, key=lambda row: newest_first.index(row.deepspeed)):
        pins = [row.python, row.torch, str(row.numpy), row.transformers]
        found = [results.get(row.name, {}).get(each, NOT_RUN) for each in CHECKS]
        lines.append([row.deepspeed, row.system, *pins, *found])
    head = ["DeepSpeed", "Ran on", "Python", "torch", "numpy", "transformers", *CHECKS]
    return markdown_table(head, lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py matrix")
    parser.add_argument("words", nargs="*", help="only rows whose name has one, such as ds0.11.2")
    parser.add_argument("--all", action="store_true", help="try every release instead of the rows")
    options = parser.parse_args()
    if options.all:
        every_release.main(options.words)
        return
    words = [word.lower() for word in options.words or [""]]
    chosen = [row for row in ROWS if any(word in row.name for word in words)]
    if not chosen:
        parser.error(f"no row has that name. They are {', '.join(row.name for row in ROWS)}")
    by_environment: dict[tuple[str, str], list[Row]] = {}
    for row in chosen:
        _wheel(row)  # before the threads start
        by_environment.setdefault((row.system, row.python), []).append(row)

    os.environ.pop("PYTHONPATH", None)  # The checks must see only what is installed.
    results: dict[str, Outcomes] = {}
    with (
        # A dozen releases of torch would stay in uv's own cache, and take 45 GB.
        tempfile.TemporaryDirectory(dir=BUILD) as os.environ["UV_CACHE_DIR"],
        ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool,
    ):
        longest_first = sorted(by_environment.values(), key=len, reverse=True)
        for found in pool.map(try_in_turn, longest_first):
            results.update(found)

    write_page("matrix", table(kept("results", results, is_partial=bool(options.words))))
    end_if_failed(results)


if __name__ == "__main__":
    main()
