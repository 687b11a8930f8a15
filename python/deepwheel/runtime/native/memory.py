"""Allocates large tensors on the host, and has the C library give freed ones back."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_LEAST_SLACK = 96 << 20

_most_needed = 0  # resident bytes, just after freed pages were given back


def empty(count: int, dtype: torch.dtype) -> Tensor:
    """Returns a flat tensor on the CPU. Linux gives it huge pages, which fill and stream faster."""
    memory = torch.empty(count, dtype=dtype, device="cpu")
    if sys.platform == "linux" and memory.nbytes >= _HUGE_PAGE:
        lead = -memory.data_ptr() % mmap.PAGESIZE
        length = (memory.nbytes - lead) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(memory.data_ptr() + lead)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return memory


def zeros(count: int, dtype: torch.dtype) -> Tensor:
    return empty(count, dtype).zero_()


def _call_glibc(name: str, *arguments: int) -> None:
    # Other C libraries give large blocks back by themselves.
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)


def give_back() -> None:
    """Returns the pages of freed tensors to the system. glibc keeps those of up to 32 MiB."""
    _call_glibc("malloc_trim", 0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def give_back_if_grown() -> None:
    """Gives freed pages back if the process is well above the most that it has needed.

    glibc seldom puts an aligned block where one of the same size was freed, so a training step's
    temporary tensors pile up as holes.
    """
    global _most_needed
    # With less slack, every step would trim, and the page faults that follow would slow it.
    slack = max(_LEAST_SLACK, _most_needed // 6)
    if sys.platform == "linux" and _resident_bytes() > _most_needed + slack:
        give_back()
        _most_needed = max(_most_needed, _resident_bytes())


def stop_keeping_freed_tensors() -> None:
    """Makes each later tensor of 1 MiB or more give its pages back when it is freed."""
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        _call_glibc("mallopt", _M_MMAP_THRESHOLD, 1 << 20)
