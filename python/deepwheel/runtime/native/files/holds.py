"""Keeps a storage's memory in place while the file engine reads or writes it.

A reference keeps a storage alive, but `resize_()` still frees its memory. torch refuses that for a
storage whose `resizable` flag is off. Its Python can turn the flag off, through `numpy()`, but
never on again, so we write the flag ourselves.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading

import torch
from torch import Tensor

_PROBE_BYTES = 12345
_SEARCHED_BYTES = 64  # fewer than any c10::StorageImpl has

_counts: dict[int, int] = {}  # the holds on each storage that was resizable, by its address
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


class Hold:
    """Keeps a tensor's storage alive, and makes torch refuse to resize it, until release()."""

    def __init__(self, tensor: Tensor) -> None:
        self._storage = tensor.untyped_storage()
        self._flag: ctypes.c_bool | None = None
        if (offset := _flag_offset()) is None:
            return
        key = self._storage._cdata
        flag = ctypes.c_bool.from_address(key + offset)
        with _counting:
            if flag.value or key in _counts:
                _counts[key] = _counts.get(key, 0) + 1
                self._flag, flag.value = flag, False

    def release(self) -> None:
        with _counting:
            flag, self._flag, key = self._flag, None, self._storage._cdata
            if flag is None:
                return
            _counts[key] -= 1
            if not _counts[key]:
                del _counts[key]
                flag.value = True

    __del__ = release  # if Ctrl-C came before the transfer was queued
