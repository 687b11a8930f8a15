"""Releases CUDA resources, but never at a moment that could break a CUDA graph capture.

Destroying a graph or unpinning memory invalidates a capture on any thread, and the garbage
collector runs finalizers at any time. Such releases wait for the next native call instead.
"""

from __future__ import annotations

import gc
import os
import threading
from collections import deque
from collections.abc import Callable

import torch

_waiting: deque[Callable[[], object]] = deque()
_releasing = threading.Lock()
_is_collecting = False


def _note_collection(phase: str, info: object) -> None:
    global _is_collecting
    _is_collecting = phase == "start"


def watch_the_collector() -> None:
    """Call this on acquiring a resource. Processes that use no GPU are spared the callback."""
    if _note_collection not in gc.callbacks:
        gc.callbacks.append(_note_collection)


def release(action: Callable[[], object]) -> None:
    """Runs the action now if that is safe, and otherwise later. Actions keep their order."""
    _waiting.append(action)
    catch_up()


def _is_capturing() -> bool:
    is_in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return bool(is_in_use and torch.cuda.is_current_stream_capturing())


def catch_up() -> None:
    """Runs the releases that are waiting, if that is safe."""
    if not _waiting or _is_collecting or not _releasing.acquire(blocking=False):
        return
    try:
        while _waiting and not _is_capturing():
            _waiting.popleft()()
    finally:
        _releasing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)  # A forked child cannot use CUDA.
