"""Starts and stops the process of one step, and reads its output."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

# Seconds that a step gets after each signal. SIGINT raises KeyboardInterrupt. A step that hangs in
# native code never sees that, so SIGABRT follows, on which faulthandler prints the Python stack.
GRACE = {signal.SIGINT: 4.0, signal.SIGABRT: 1.0, signal.SIGKILL: 2.0}
HEAD_BYTES, TAIL_BYTES = 30_000, 30_000

_KEEPER = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).absolute().parents[2])!r}); "
    f"from {__package__} import keeper; sys.exit(keeper.main())"
)


class Process:
    def __init__(
        self, command: Sequence[str], folder: Path, variables: Mapping[str, str], log: Path
    ) -> None:
        self._log = log
        self._signals = list(GRACE)
        self._next_signal_at: float | None = None
        self.started = time.monotonic()
        with log.open("wb") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _KEEPER, *command],
                cwd=folder,
                env={**os.environ, **variables, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # A kill of the check's process group must spare it.
            )

    def stop(self) -> None:
        """Begins to stop the step. `poll` sends the signals, one after another."""
        if self._next_signal_at is None:
            self._next_signal_at = time.monotonic()

    def poll(self) -> int | None:
        """Returns the exit status, or None while the step runs."""
        status = self._keeper.poll()
        is_due = self._next_signal_at is not None and time.monotonic() >= self._next_signal_at
        if status is not None or not is_due:
            return status
        if not self._signals:  # A process that is stuck in the driver can survive SIGKILL.
            return 128 + signal.SIGKILL
        number = self._signals.pop(0)
        self._next_signal_at = time.monotonic() + GRACE[number]
        assert self._keeper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._keeper.stdin.write(bytes([number]))
        return None

    def close(self) -> None:
        """Has the keeper kill whatever is left of the step."""
        assert self._keeper.stdin
        self._keeper.stdin.close()

    def output(self) -> str:
        """Returns the output so far, without its middle if it is long."""
        with self._log.open("rb") as file:
            data = file.read(HEAD_BYTES)
            if (extra := self._log.stat().st_size - HEAD_BYTES - TAIL_BYTES) > 0:
                data += f"\n[{extra} bytes left out]\n".encode()
                file.seek(extra, os.SEEK_CUR)
            return (data + file.read(TAIL_BYTES)).decode(errors="replace")
