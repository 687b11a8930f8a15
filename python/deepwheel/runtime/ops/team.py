"""Fits the OpenMP team of the calling thread to the cores that the thread may use.

torch.set_num_threads() would also change the default of every thread that starts later.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..native.abi import Threads
from ..native.threads import thread_source

_Body = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_this_thread = threading.local()


@functools.cache
def _openmp() -> ctypes.CDLL | None:
    """Returns a library through which torch's OpenMP functions are found, if it has any."""
    if sys.platform == "win32":
        is_loaded = thread_source().code is Threads.OPENMP_INTEL
        return ctypes.CDLL("libiomp5md.dll") if is_loaded else None
    else:  # noqa: RET505, so that mypy sees each platform's branch alone
        module = ctypes.CDLL(torch._C.__file__, mode=os.RTLD_NOLOAD)
        return module if hasattr(module, "omp_set_num_threads") else None


def _size_of_team(openmp: ctypes.CDLL, most: int) -> int:
    """Returns how many threads to use. If the caller has moved to other cores, they follow it."""
    if sys.platform == "win32" or not hasattr(os, "sched_getaffinity"):
        return min(most, os.cpu_count() or 1) if most > 0 else torch.get_num_threads()
    cores = os.sched_getaffinity(0)
    size = min(most, len(cores)) if most > 0 else len(cores)
    # A member inherits the caller's cores only when it starts.
    has_moved = getattr(_this_thread, "cores", cores) != cores
    if size > 1:
        _this_thread.cores = cores
        if has_moved and thread_source().code is Threads.OPENMP_GNU:
            openmp.GOMP_parallel(_Body(lambda _: os.sched_setaffinity(0, cores)), None, size, 0)
    return size


@contextmanager
def fitted(most: int) -> Iterator[None]:
    """Runs the block's kernels on one thread for each core, or on `most` if that is positive."""
    if (openmp := _openmp()) is None:
        yield
        return
    before = torch.get_num_threads()  # A thread's first call sets its count, so it comes first.
    openmp.omp_set_num_threads(_size_of_team(openmp, most))
    try:
        yield
    finally:
        openmp.omp_set_num_threads(before)
