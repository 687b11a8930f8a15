"""Wraps the file engine so that a fork, Ctrl-C or garbage collection is safe. Needs no torch."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from typing import Optional

from .. import abi
from ..library import check, library
from . import lost_writes
from .transfers import Transfer, TransferError

_PATIENCE_MS = 100  # Python handles signals only between native calls.

Afterwards = Optional[Callable[[], object]]


def _first_of(failures: list[TransferError]) -> TransferError:
    if len(failures) > 1:
        failures[0].strerror = f"{failures[0]} {len(failures) - 1} more failed after it."
    return failures[0]


class FileQueue:
    def __init__(self, block_size: int, queue_depth: int, threads: int) -> None:
        sizes = {"block_size": block_size, "queue_depth": queue_depth, "threads": threads}
        in_range = {name: max(-(2**62), min(size, 2**62)) for name, size in sizes.items()}
        self._settings = abi.FILE_SETTINGS.pack(**in_range)
        self.lock = threading.RLock()
        self._engine = ctypes.c_void_p()
        self._pending: deque[tuple[Transfer, Afterwards]] = deque()
        self._failures: list[TransferError] = []
        self._written: set[str] = set()  # the places of the pending writes
        with _forking:
            self._create_engine()
            _queues.add(self)

    def _create_engine(self) -> None:
        check(library().dw_create_file_engine(self._settings, ctypes.byref(self._engine)))

    def start(self, transfer: Transfer, afterwards: Afterwards = None) -> None:
        """Queues a transfer. If it succeeds, settle() calls `afterwards`."""
        with self.lock:
            try:
                self._check_earlier_writes(transfer)
            except BaseException:
                transfer.close()
                raise
            self._pending.append((transfer, afterwards))
            if transfer.request.is_write:
                self._written.add(transfer.place)
                _writing.add(self)
            if not self._engine:
                self._create_engine()
            check(library().dw_start_transfer(self._engine, ctypes.byref(transfer.request)))

    def _check_earlier_writes(self, transfer: Transfer) -> None:
        """Raises if a write to this file has failed on another queue, unknown to its caller.

        A read waits for such writes. A write does not, so that queues can fill a file side by side.
        """
        for other in list(_writing):
            # A thread that has the other's lock may be waiting for ours.
            if (
                other is not self
                and transfer.place in other._written
                and other.lock.acquire(blocking=False)
            ):
                try:
                    if not transfer.request.is_write or library().dw_await_transfers(
                        other._engine, 0
                    ):
                        other.settle()
                finally:
                    other.lock.release()
        lost_writes.check(transfer.place, self._failures)

    def _await(self) -> None:
        while not library().dw_await_transfers(self._engine, _PATIENCE_MS):
            pass

    def settle(self) -> None:
        """Waits for every transfer, and keeps the failures for finish()."""
        with self.lock:
            self._await()
            while self._pending:
                transfer, afterwards = self._pending[0]
                try:
                    if failure := transfer.close():
                        self._failures.append(failure)
                        if transfer.request.is_write:
                            lost_writes.note(transfer.place, failure)
                    elif afterwards and transfer.has_moved:
                        afterwards()
                except TransferError as error:
                    self._failures.append(error)
                except Exception:
                    self._pending.popleft()  # After Ctrl-C it stays, and is tried again.
                    raise
                self._pending.popleft()
            self._written.clear()
            _writing.discard(self)

    def _take_failures(self) -> list[TransferError]:
        with self.lock:
            self.settle()
            failures, self._failures = self._failures, []
        return failures

    def finish(self) -> None:
        """Waits for every transfer, and raises the first failure since the last call."""
        if failures := self._take_failures():
            lost_writes.forget(failures)
            raise _first_of(failures)

    def close(self) -> None:
        """Frees the threads. A later transfer would start new ones.

        No caller is there to hear of a failed write, so the next use of its file raises.
        """
        with self.lock:
            failures = self._take_failures()
            engine, self._engine = self._engine, ctypes.c_void_p()
            library().dw_destroy_file_engine(engine)
        if failures:
            message = f"Nothing waited for this: {_first_of(failures)}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


_queues: weakref.WeakSet[FileQueue] = weakref.WeakSet()
_writing: set[FileQueue] = set()  # the queues that have pending writes
_forking = threading.RLock()
_held: list[FileQueue] = []


def _before_fork() -> None:
    """Locks every queue, and waits for its transfers.

    On older kernels, a direct read that spans a fork can land in the wrong process's pages.
    """
    _forking.acquire()
    for queue in list(_queues):
        queue.lock.acquire()
        _held.append(queue)
        queue._await()


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _forking.release()


def _in_child() -> None:
    for queue in _queues:
        queue._engine = ctypes.c_void_p()  # Its threads are the parent's.
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
