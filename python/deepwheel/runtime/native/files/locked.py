"""Pinned tensors: locked in RAM, and registered with the CUDA driver if a GPU is in use."""

from __future__ import annotations

import ctypes
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .. import abi, releases
from ..library import check, library
from . import system

_REMEDY = "Use smaller buffers" if sys.platform == "win32" else "Raise `ulimit -l`"


class _Region:
    """The pages of one pinned tensor."""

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
                releases.watch_the_collector()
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

    def _when_safe(self, action: Callable[[], object]) -> None:
        # Unregistering waits for the GPU, which would break a graph capture.
        if self._gpu is not None and self._process == os.getpid():
            releases.release(action)
        else:
            action()

    def _unlock_now(self) -> bool:
        """Unlocks the pages. Returns False if the driver has failed, and may still use them."""
        if self._process != os.getpid():
            return True  # A forked child inherits neither a lock nor a registration.
        if self._gpu is not None:
            if library().dw_unregister_pages(ctypes.byref(self.pages), self._gpu):
                return False
        elif self._is_locked:
            library().dw_unlock_pages(ctypes.byref(self.pages))
        self._gpu, self._is_locked = None, False
        return True

    def _free_now(self) -> None:
        if self._unlock_now():
            library().dw_free_pages(ctypes.byref(self.pages))

    def unlock(self) -> None:
        self._when_safe(self._unlock_now)

    def free(self) -> None:
        _regions.pop(self.pages.start, None)
        self._when_safe(self._free_now)


_regions: dict[int, _Region] = {}  # by address, until they are unlocked
_warned: set[str] = set()


def _warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _gpu_in_use() -> int | None:
    """Returns the GPU to register memory with, if any, without starting CUDA."""
    wanted = os.environ.get("DS_PIN_MEMORY_REGISTER_DEVICE", "").strip().lower()
    if wanted in ("0", "false", "no", "off") or torch.version.hip is not None:
        return None
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]


def zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Returns a pinned tensor of zeros. Its memory lasts as long as any tensor that uses it."""
    size = operator.index(count) * dtype.itemsize
    if not 0 <= size <= 2**44:
        raise ValueError(f"num_elem is {count}, but a locked tensor holds from 0 bytes to 16 TiB")
    if size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    releases.catch_up()
    region = _Region(size)
    memory = (ctypes.c_char * size).from_address(region.pages.start)
    weakref.finalize(memory, region.free).atexit = False
    region.lock(_gpu_in_use())
    _regions[region.pages.start] = region
    return torch.frombuffer(memory, dtype=dtype)


def unlock(address: int) -> bool:
    """Unpins the tensor that starts at this address. Returns False if there is none."""
    region = _regions.pop(address, None)
    if region is not None:
        region.unlock()
    return region is not None


def holds(address: int, size: int) -> bool:
    regions = list(_regions.items())
    return any(start <= address <= start + each.pages.bytes - size for start, each in regions)


def is_pinned(tensor: Tensor) -> bool:
    """Whether the tensor's memory is pinned, by us or by torch."""
    return tensor.is_cpu and (holds(tensor.data_ptr(), tensor.nbytes) or tensor.is_pinned())
