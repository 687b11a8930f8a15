"""The parent process of one step. It makes sure that no process of the step outlives the check.

The check holds the other end of its standard input. That pipe closes however the check ends,
SIGKILL included, and the keeper then kills everything below it. Each byte that arrives on the pipe
is a signal to send to the step.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _prepare_step() -> None:
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A CUDA process dumps gigabytes.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs inherit SIG_IGN.


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # It has just ended.
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found


def _kill_descendants(group: int) -> None:
    """Kills the step's process group, and then the orphans that left it, level by level."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(0.01)


def main() -> int:
    """Runs the command in sys.argv, and returns its exit status as a shell would."""
    _prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, even after setsid.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    step = subprocess.Popen(
        sys.argv[1:], stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_prepare_step
    )
    try:
        while (status := step.poll()) is None:
            if select.select([0], [], [], 0.05)[0]:
                if not (request := os.read(0, 1)):
                    return 128 + signal.SIGKILL
                os.killpg(step.pid, request[0])
    finally:
        _kill_descendants(step.pid)
    return status if status >= 0 else 128 - status
