"""Keys and values that grow in place, and yet behave as if each step had copied them.

A cache is two ordinary tensors [batch, heads, length, size] that view the front of a longer buffer.
Only the latest pair made from a buffer may grow into the rest, once. Any other pair, whether
reordered, cropped, copied or used before, is first copied to a new buffer.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import abi
from .attached import Attached

KVCache = tuple[Tensor, Tensor]


class KVBuffer:
    """The right to write past a pair's end."""

    __slots__ = ("_front", "_memory", "_start", "_strides", "capacity", "dtype", "packed")

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        """For a pair of this shape, and an eighth more, so that moves stay rare."""
        batch, heads, length, size = shape
        self.capacity, self.dtype = length + max(length // 8, 32), dtype
        self._memory = torch.empty(
            (2, batch, heads, self.capacity, size), dtype=dtype, device=device
        )
        self._start, *self._strides = self._memory.stride()
        self._front = self._memory.data_ptr()
        values = self._front + self._start * self._memory.element_size()
        self.packed = abi.KV_CACHE.pack(keys=self._front, values=values, capacity=self.capacity)

    def pair(self, shape: tuple[int, ...]) -> KVCache:
        """Once the buffer holds that much. The right passes to the pair."""
        keys = self._memory.as_strided(shape, self._strides, 0)
        values = self._memory.as_strided(shape, self._strides, self._start)
        _latest.put(keys, _Latest(self, values, (shape, shape, self._front, values.data_ptr())))
        return keys, values


class _Latest(NamedTuple):
    kv_buffer: KVBuffer
    values: Tensor
    looks: tuple[object, ...]


_latest: Attached[_Latest] = Attached()


def claim_buffer(pair: KVCache, length: int) -> KVBuffer | None:
    """Takes the right to grow this pair in place to that length, if it has one."""
    keys, values = pair
    latest = _latest.take(keys)
    if latest is None or latest.values is not values or latest.kv_buffer.capacity < length:
        return None
    looks = keys.shape, values.shape, keys.data_ptr(), values.data_ptr()
    return latest.kv_buffer if looks == latest.looks else None
