"""Runs a program that must finish, out of reach of the console and its signals."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..runtime.doctor import console, stopping

_APART: dict[str, Any]
if sys.platform == "win32":
    _APART = {"creationflags": subprocess.CREATE_NO_WINDOW}  # a hidden console of its own
else:
    _APART = {
        "start_new_session": True,
        # A service manager signals every process, whatever its session.
        "preexec_fn": lambda: signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS),
    }


def run(command: list[str], *, logs: Path) -> int:
    """Runs the command, shows its output as it comes, and returns its exit status.

    The output passes through files in `logs`, since a closed pipe or terminal would stop the
    command. So it also finishes if this process is killed, as Windows does when a console closes.
    """
    streams = {logs / "stdout": sys.stdout, logs / "stderr": sys.stderr}
    with ExitStack() as stack:
        out, err = (stack.enter_context(path.open("wb")) for path in streams)
        readers = [
            stack.enter_context(path.open(encoding="utf-8", errors="replace")) for path in streams
        ]
        env = {**os.environ, "PYTHONIOENCODING": "utf-8"}
        child = stack.enter_context(
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=env, **_APART
            )
        )
        status = None
        while status is None:
            time.sleep(0.05)
            status = child.poll()
            for reader, stream in zip(readers, streams.values()):
                with suppress(OSError):
                    console.write(stream, reader.read())
    return status
