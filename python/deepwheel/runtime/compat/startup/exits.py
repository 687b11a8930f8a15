"""Lets gloo's threads finish before Python shuts down.

A collective returns before gloo's thread has released its tensors, which takes the GIL. Python ends
a thread that is still waiting for the GIL at shutdown, and that aborts the process.
"""

from __future__ import annotations

import atexit
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ..patching import Function, wrap

_PAUSE_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 2.0  # A thread of the program's own may never rest.


def _is_another_thread_busy() -> bool:
    """Whether a thread besides this one runs or is ready to. Only Linux tells.

    Every thread counts, since most torch versions give gloo's no name.
    """
    if sys.platform != "linux":
        return False
    busy = 0
    for file in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):  # The thread has ended.
            busy += file.read_bytes().rpartition(b") ")[2].startswith((b"R", b"D"))
    return busy > 1


def wait_for_gloo(module: ModuleType) -> None:
    """Makes a process that has started a process group wait at exit until its threads rest.

    They cannot be joined: DeepSpeed keeps its groups alive even past destroy_process_group(), and
    a rank that has failed must not wait for a collective that will never end.
    """
    has_group = False

    @wrap(module.TorchBackend, "init_process_group")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        nonlocal has_group
        has_group = True
        original(*args, **kwargs)

    @atexit.register  # Now, so that it follows the exit handlers that the program adds later.
    def wait() -> None:
        if has_group:
            deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
            while _is_another_thread_busy() and time.monotonic() < deadline:
                time.sleep(_PAUSE_SECONDS)
            time.sleep(_PAUSE_SECONDS)
