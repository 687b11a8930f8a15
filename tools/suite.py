"""Runs the tests in stages, in the development environment."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence

from . import changes, lint, simulation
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


def _in_parallel(markers: str, **variables: str) -> bool:
    workers = ("-p", "xdist.plugin", "-n", str(min(os.cpu_count() or 1, 4)), "--dist", "loadgroup")
    return _pytest("-q", *workers, "--durations", "10", "-m", markers, **variables)


def _run_stages(groups: Sequence[str]) -> list[str]:
    """Runs every stage, even after a failure, and returns the names of those that failed."""
    slow = " or ".join(f'slow(group="{group}")' for group in groups)
    stages = {
        "Tests on the CPU": lambda: _in_parallel("not (cuda or rerun or slow)"),
        "Tests on CUDA": lambda: _in_parallel("cuda", **_cuda_variables()),
        "Wine and older releases": lambda: _in_parallel("rerun and not slow"),
    }
    if groups:
        stages[f"Slow groups: {', '.join(groups)}"] = lambda: _in_parallel(slow)
    failed = []
    for name, run in stages.items():
        with stage(name):
            failed += [] if run() else [name]
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py test", allow_abbrev=False)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="lint and test all, and record a pass")
    choice.add_argument("--cuda", action="store_true", help="the cuda cases among those named")
    options, for_pytest = parser.parse_known_args()
    os.environ.pop("PYTHONPATH", None)  # The tests must see only what is installed.
    if options.all and for_pytest:
        parser.error("--all runs every test, so it takes no arguments for pytest")
    if options.cuda:
        return not _pytest("-m", "cuda", *for_pytest, **_cuda_variables())
    if for_pytest:
        return not _pytest(*for_pytest)

    commit = changes.clean_commit()
    failed = ["Lint"] if options.all and not lint.run(None) else []
    groups = changes.groups_for(None if options.all else changes.changed())
    failed += _run_stages(groups)
    if left_out := [group for group in changes.GROUPS if group not in groups]:
        print(f"Left out, as unchanged since the last full run: {', '.join(left_out)}")
    if failed:
        print(f"FAILED: {'; '.join(failed)}")
    elif options.all and commit and commit == changes.clean_commit() and "CI" in os.environ:
        changes.RECORD.write_bytes(f"{commit}\n".encode())
        print(f"Recorded the pass in {changes.RECORD}. Commit that file.")
    elif options.all:
        print("The pass is not recorded. That needs a committed tree, and CI=true against skips.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
