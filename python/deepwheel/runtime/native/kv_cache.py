"""Keys and values that grow in place, and yet behave as if each step had copied them.

A cache is two ordinary tensors [batch, heads, length, size] that view the front of a longer buffer.
Only the latest pair made from a buffer may grow into the rest, once. Any other pair, whether
reordered, cropped, copied or used before, is first copied to a new buffer.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from .attached import Attached

Pair = tuple[Tensor, Tensor]

_CACHE = struct.Struct("=QQq")


class Room:
    """The right to write past a pair's end."""

    __slots__ = ("_buffer", "_front", "_start", "_strides", "capacity", "dtype", "packed")

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        """For a pair of this shape, and an eighth more, so that moves stay rare."""
        batch, heads, length, size = shape
        self.capacity, self.dtype = length + max(length // 8, 32), dtype
        self._buffer = torch.empty(
            (2, batch, heads, self.capacity, size), dtype=dtype, device=device
        )
        self._start, *self._strides = self._buffer.stride()
        self._front = self._buffer.data_ptr()
        values = self._front + self._start * self._buffer.element_size()
        self.packed = _CACHE.pack(self._front, values, self.capacity)

    def pair(self, shape: tuple[int, ...]) -> Pair:
        """Once the buffer holds that much. The right passes to the pair."""
        keys = self._buffer.as_strided(shape, self._strides, 0)
        values = self._buffer.as_strided(shape, self._strides, self._start)
        _latest.put(keys, _Latest(self, values, (shape, shape, self._front, values.data_ptr())))
        return keys, values


class _Latest(NamedTuple):
    room: Room
    values: Tensor
    looks: tuple[object, ...]


_latest: Attached[_Latest] = Attached()


def room_after(pair: Pair, length: int) -> Room | None:
    """Takes the right to grow this pair in place to that length, if it has one."""
    keys, values = pair
    latest = _latest.take(keys)
    if latest is None or latest.values is not values or latest.room.capacity < length:
        return None
    looks = keys.shape, values.shape, keys.data_ptr(), values.data_ptr()
    return latest.room if looks == latest.looks else None
