"""Keeps a storage's memory in place while the file engine reads or writes it.

A reference keeps a storage alive, but `resize_()` still frees its memory. torch refuses that for a
storage whose `resizable` flag is off. Its Python can turn the flag off, through `numpy()`, but
never on again, so we write the flag ourselves. A move to shared memory ignores the flag.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable

import torch
from torch import Tensor

_PROBE_BYTES = 12345
_SEARCHED_BYTES = 72  # fewer than any c10::StorageImpl has

_SHARING = ("_share_fd_cpu_", "_share_filename_cpu_")

_held: dict[int, tuple[int, bool]] = {}  # by a storage's address: its holds, and its own flag
_counting = threading.RLock()  # The garbage collector may end a hold at any time.


def _can_resize(storage: torch.UntypedStorage) -> bool:
    try:
        storage.resize_(_PROBE_BYTES)
    except RuntimeError:
        return False
    return True


@functools.cache
def _flag_offset() -> int | None:
    """Finds the flag, which follows the size in c10::StorageImpl, and proves it on a spare one."""
    storage = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device="cpu").untyped_storage()
    fields = ctypes.string_at(storage._cdata, _SEARCHED_BYTES)
    size = fields.find(_PROBE_BYTES.to_bytes(8, sys.byteorder))
    offset = fields.find(b"\1", size + 8, size + 10)
    if size < 0 or offset < 0:
        return None
    flag = ctypes.c_bool.from_address(storage._cdata + offset)
    flag.value = False
    is_refused = not _can_resize(storage)
    flag.value = True
    return offset if is_refused and _can_resize(storage) else None


def is_possible() -> bool:
    """Whether this torch's storages can be held. If not, transfers must go through a copy."""
    return _flag_offset() is not None


def _unless_held(share: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(share)
    def guarded(storage: torch.UntypedStorage, *args: object, **kwargs: object) -> object:
        if storage._cdata in _held and not storage.is_shared():
            raise RuntimeError(
                "A tensor cannot move to shared memory while a file transfer uses it. "
                "Call wait() first."
            )
        return share(storage, *args, **kwargs)

    return guarded


@functools.cache
def _guard_sharing() -> None:
    """It changes the class, since torch 2.1 makes a new Python object at each use of a storage."""
    for name in _SHARING:
        setattr(torch.UntypedStorage, name, _unless_held(getattr(torch.UntypedStorage, name)))


def _flag_of(storage: torch.UntypedStorage) -> ctypes.c_bool:
    offset = _flag_offset()
    return (
        ctypes.c_bool() if offset is None else ctypes.c_bool.from_address(storage._cdata + offset)
    )


class Hold:
    """Keeps a tensor's storage alive, and makes torch refuse to move it, until release()."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage: torch.UntypedStorage | None = None
        storage = tensor.untyped_storage()
        flag = _flag_of(storage)
        with _counting:
            count, is_resizable = _held.get(storage._cdata, (0, flag.value))
            _held[storage._cdata], self._storage = (count + 1, is_resizable), storage
            flag.value = False
            _guard_sharing()

    def release(self) -> None:
        with _counting:
            storage, self._storage = self._storage, None
            if storage is None:
                return
            count, is_resizable = _held[storage._cdata]
            _held[storage._cdata] = count - 1, is_resizable
            if count == 1:
                del _held[storage._cdata]
                _flag_of(storage).value = is_resizable

    __del__ = release  # if Ctrl-C came before the transfer was queued
