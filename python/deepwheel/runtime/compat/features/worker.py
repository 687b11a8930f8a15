"""A thread that runs CPU jobs in order, on its own share of the cores."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for_futures
from typing import TypeVar

import torch

Result = TypeVar("Result")

THREAD = "deepwheel zenflow worker"
_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _limit_own_threads(count: int) -> int:
    torch.get_num_threads()  # A thread's first call takes the process's count, over any other.
    torch.set_num_threads(count)
    return threading.get_ident()


class Worker:
    """Starts its thread with the first job. Python finishes the queued jobs before it exits."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool: ThreadPoolExecutor | None = None
        self._ident: int | None = None
        self._last: Future[object] | None = None
        _workers.add(self)

    def _started(self) -> ThreadPoolExecutor:
        if self._pool is None:
            own, pool = torch.get_num_threads(), ThreadPoolExecutor(1, THREAD)
            self._ident = pool.submit(_limit_own_threads, self._threads).result()
            torch.set_num_threads(own)  # The last call also sets the count of threads to come.
            self._pool = pool
        return self._pool

    def submit(self, job: Callable[[], Result]) -> Future[Result]:
        try:
            future = self._started().submit(job)
        except RuntimeError:  # Python is exiting, or the system has no thread to spare.
            self.wait()
            future = Future()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
        self._last = future  # type: ignore[assignment]
        return future

    def wait(self) -> None:
        """Returns when every job has ended, well or not."""
        while self._last is not None and not self._last.done():
            wait_for_futures([self._last], timeout=0.1)  # Ctrl-C cannot end a wait on Windows.
        self._last = None

    def close(self) -> None:
        """Finishes the jobs and ends the thread. Another job starts a new one."""
        pool, self._pool = self._pool, None
        if pool is not None:
            # The garbage collector may destroy an engine from any thread, this one's included.
            pool.shutdown(wait=threading.get_ident() != self._ident)


def _finish_before_fork() -> None:
    """A child has none of the threads, so it could never finish a job that is half done."""
    for worker in list(_workers):
        worker.wait()


def _forget_threads() -> None:
    for worker in _workers:
        worker._pool = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_before_fork, after_in_child=_forget_threads)
