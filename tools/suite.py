"""Runs the tests in stages, in the development environment."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial

from . import changes, simulation
from .paths import ROOT
from .stages import stage
from .targets import LINUX, find_target


def _cuda_variables() -> dict[str, str]:
    """Returns the environment for the cuda cases: a GPU's if there is one, else the simulation."""
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if subprocess.run(probe).returncode == 0:
        return {"DS_ACCELERATOR": "cuda"}
    return simulation.variables() if find_target() is LINUX else {}


def _pytest(*arguments: str, **variables: str) -> bool:
    command = [sys.executable, "-m", "pytest", *arguments]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **variables}).returncode == 0


def _in_parallel(
    markers: str, *files: str, spare_workers: int = 0, variables: dict[str, str] | None = None
) -> bool:
    count = min(os.cpu_count() or 1, 4) + spare_workers
    workers = ("-p", "xdist.plugin", "-n", str(count), "--dist", "loadgroup")
    return _pytest("-q", *workers, "--durations", "10", "-m", markers, *files, **variables or {})


def _stages(*, is_whole: bool) -> Iterator[tuple[str, Callable[[], bool]]]:
    """Yields each stage's name, and a function that runs it and says whether it passed."""
    yield "Tests on the CPU", partial(_in_parallel, "not (cuda or rerun or slow)")
    yield "Tests on CUDA", lambda: _in_parallel("cuda", variables=_cuda_variables())
    # A worker often waits here, for a download or for another's build.
    rerun = ("rerun and not slow", *changes.files_marked("rerun"))
    yield "Wine and older releases", partial(_in_parallel, *rerun, spare_workers=1)
    for group in changes.GROUPS:
        if is_whole or changes.depends_on(group, changes.changed_for(group)):
            marker = f'slow(group="{group}")'
            passes = partial(_in_parallel, marker, *changes.files_marked(marker))
            yield f"Slow group: {group}", partial(changes.run_and_record, group, passes)
        else:
            print(f"Left out, as unchanged since it passed: the slow group {group}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py test", allow_abbrev=False)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="run every slow group too")
    choice.add_argument("--cuda", action="store_true", help="the cuda cases among those named")
    options, for_pytest = parser.parse_known_args()
    os.environ.pop("PYTHONPATH", None)  # The tests must see only what is installed.
    if options.all and for_pytest:
        parser.error("--all runs every test, so it takes no arguments for pytest")
    if options.cuda:
        return not _pytest("-m", "cuda", *for_pytest, **_cuda_variables())
    if for_pytest:
        return not _pytest(*for_pytest)

    failed = []
    for name, passes in _stages(is_whole=options.all):  # Later stages run after a failure too.
        with stage(name):
            failed += [] if passes() else [name]
    if failed:
        print(f"FAILED: {'; '.join(failed)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
