"""Finds torch's OpenMP runtime. A second thread pool would compete with its spinning threads."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import NamedTuple

import torch

from .. import FIRST_PROCESS
from .abi import Threads
from .library import address_of_function


class ThreadSource(NamedTuple):
    """The thread pool that CPU kernels run on. `entry` is the address of OpenMP's fork function."""

    code: Threads
    entry: int
    description: str


OWN_POOL = ThreadSource(Threads.OWN_POOL, 0, "deepwheel's own pool")


@functools.cache
def _torch_openmp() -> ThreadSource:
    """Finds torch's OpenMP runtime among the loaded libraries, or else returns our own pool."""
    try:
        if sys.platform == "win32":
            find = ctypes.WinDLL("kernel32").GetModuleHandleW
            find.restype = ctypes.c_void_p
            if not (handle := find("libiomp5md.dll")):
                return OWN_POOL
            entry = address_of_function(
                ctypes.CDLL("libiomp5md.dll", handle=handle)["__kmpc_fork_call"]
            )
            return ThreadSource(Threads.OPENMP_INTEL, entry, "torch's OpenMP runtime")
        else:  # noqa: RET505, so that mypy sees each platform's branch alone
            # A symbol looked up through torch's own module is the copy that torch uses.
            module = ctypes.CDLL(torch._C.__file__, mode=os.RTLD_NOLOAD)
            return ThreadSource(
                Threads.OPENMP_GNU,
                address_of_function(module.GOMP_parallel),
                "torch's OpenMP runtime",
            )
    except (OSError, AttributeError):
        return OWN_POOL


def thread_source() -> ThreadSource:
    # In a forked child GNU OpenMP waits forever for threads that only the parent has.
    return _torch_openmp() if os.getpid() == FIRST_PROCESS else OWN_POOL
