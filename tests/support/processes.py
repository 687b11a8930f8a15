"""Runs test code where DeepSpeed has not been imported yet."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

from tools.paths import ROOT

# A fork server has torch imported already, which saves seconds for each process.
CONTEXT = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def _prepare(path, variables):
    gc.freeze()  # Each collection would walk all of torch's objects, and copy their pages.
    sys.path[:0] = [str(path)] if path else []
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def in_fresh_process(function, *arguments, path=None, **variables):
    """Returns or raises what the function does. A variable that is None is removed."""
    with ProcessPoolExecutor(1, CONTEXT, _prepare, (path, variables)) as pool:
        return pool.submit(function, *arguments).result(timeout=1200)


def run(*command, check=True, cwd=ROOT, **variables):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=1500,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
