"""Tensors whose memory stays in RAM, and is known to the CUDA driver if a GPU is in use."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import sys
import warnings
import weakref

import torch
from torch import Tensor

from .. import abi
from ..library import check, library
from . import system

_REMEDY = "Use smaller buffers" if sys.platform == "win32" else "Raise `ulimit -l`"


class _Region:
    def __init__(self, size: int) -> None:
        self.pages = abi.Pages(start=0, bytes=size)
        check(library().dw_allocate_pages(ctypes.byref(self.pages)))
        self._process, self._is_locked = os.getpid(), False
        self._gpu: int | None = None

    def lock(self, gpu: int | None) -> None:
        if gpu is not None:
            try:
                check(library().dw_register_pages(ctypes.byref(self.pages), gpu))
            except RuntimeError as error:
                _warn_once("CUDA", f"Copies to the GPU will be slower, but correct. {error}")
            else:
                self._gpu = gpu
                return
        code = library().dw_lock_pages(ctypes.byref(self.pages))
        self._is_locked = not code
        if code:
            _warn_once(
                "system",
                f"The system refused to lock {self.pages.bytes} bytes in RAM "
                f"({system.error_of(code).strerror}). Results are the same, but the memory may be "
                f"swapped out. {_REMEDY} to avoid that.",
            )

    def unlock(self) -> None:
        if self._process != os.getpid():
            return  # A fork passes on neither.
        if self._gpu is not None:
            check(library().dw_unregister_pages(ctypes.byref(self.pages), self._gpu))
        elif self._is_locked:
            library().dw_unlock_pages(ctypes.byref(self.pages))
        self._gpu, self._is_locked = None, False

    def free(self) -> None:
        _regions.pop(self.pages.start, None)
        # If the driver has failed it may still use the pages, so they are never given back.
        with contextlib.suppress(RuntimeError):
            self.unlock()
            library().dw_free_pages(ctypes.byref(self.pages))


_regions: dict[int, _Region] = {}  # by address, until they are unlocked
_warned: set[str] = set()


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _gpu_in_use() -> int | None:
    """Never starts CUDA. DeepSpeed's own variable turns registration off."""
    wanted = os.environ.get("DS_PIN_MEMORY_REGISTER_DEVICE", "").strip().lower()
    if wanted in ("0", "false", "no", "off") or torch.version.hip is not None:
        return None
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def zeros(count: int, dtype: torch.dtype) -> Tensor:
    """The memory lasts as long as any tensor that uses it."""
    size = operator.index(count) * dtype.itemsize
    if not 0 <= size <= 2**44:
        raise ValueError(f"num_elem is {count}, but a locked tensor holds from 0 bytes to 16 TiB")
    if size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    region = _Region(size)
    memory = (ctypes.c_char * size).from_address(region.pages.start)
    weakref.finalize(memory, region.free).atexit = False
    region.lock(_gpu_in_use())
    _regions[region.pages.start] = region
    return torch.frombuffer(memory, dtype=dtype)


def unlock(address: int) -> bool:
    """False unless a locked tensor starts there."""
    region = _regions.pop(address, None)
    if region is not None:
        region.unlock()
    return region is not None


def holds(address: int, size: int) -> bool:
    regions = list(_regions.items())
    return any(start <= address <= start + each.pages.bytes - size for start, each in regions)


def is_pinned(tensor: Tensor) -> bool:
    """By us or by torch."""
    return tensor.is_cpu and (holds(tensor.data_ptr(), tensor.nbytes) or tensor.is_pinned())
