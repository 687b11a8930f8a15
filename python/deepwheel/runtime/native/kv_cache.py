"""A KV cache that grows in place, yet behaves as if each step had copied it.

A cache is a pair of ordinary tensors [batch, heads, length, size] that view the front of a longer
buffer. Only the newest pair made from a buffer may append in place, and only once. Any other pair,
whether reordered, cropped, copied or used before, is first copied to a new buffer.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import abi
from .attached import Attached
from .extents import all_fit

KVCache = tuple[Tensor, Tensor]


class KVBuffer:
    """A KV cache buffer with spare capacity. Only its newest view may append in place."""

    __slots__ = ("_front", "_memory", "_start", "_strides", "capacity", "dtype", "packed")

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        """Allocates a cache of this shape, plus an eighth or more, so that copies stay rare."""
        batch, heads, length, size = shape
        self.capacity, self.dtype = length + max(length // 8, 32), dtype
        self._memory = torch.empty(
            (2, batch, heads, self.capacity, size), dtype=dtype, device=device
        )
        # torch.save() writes a view's whole buffer, which must not leak what the memory last held.
        self._memory.narrow(3, length, self.capacity - length).zero_()
        self._start, *self._strides = self._memory.stride()
        self._front = self._memory.data_ptr()
        values = self._front + self._start * self._memory.element_size()
        self.packed = abi.KV_CACHE.pack(keys=self._front, values=values, capacity=self.capacity)

    def is_whole(self) -> bool:
        """Whether the spare capacity is still there. Its views' storage may have been resized."""
        memory = self._memory
        is_in_place = memory.data_ptr() == self._front
        return is_in_place and all_fit([memory], [2 * self._start], [self.dtype.itemsize])

    def pair(self, shape: tuple[int, ...]) -> KVCache:
        """Returns views of the keys and values, which become the newest pair.

        The buffer must already be filled to this shape.
        """
        keys = self._memory.as_strided(shape, self._strides, 0)
        values = self._memory.as_strided(shape, self._strides, self._start)
        _latest.put(keys, _Latest(self, values, (shape, shape, self._front, values.data_ptr())))
        return keys, values


class _Latest(NamedTuple):
    kv_buffer: KVBuffer
    values: Tensor
    fingerprint: tuple[object, ...]


_latest: Attached[_Latest] = Attached()


def claim_buffer(pair: KVCache, length: int) -> KVBuffer | None:
    """Returns the pair's buffer if the pair may grow in place to `length`, and otherwise None.

    A pair can be claimed only once.
    """
    keys, values = pair
    latest = _latest.take(keys)
    if latest is None or latest.values is not values or latest.kv_buffer.capacity < length:
        return None
    fingerprint = keys.shape, values.shape, keys.data_ptr(), values.data_ptr()
    return (
        latest.kv_buffer
        if fingerprint == latest.fingerprint and latest.kv_buffer.is_whole()
        else None
    )
