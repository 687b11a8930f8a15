"""KV caches that grow in place, yet behave as if each step had copied them.

The caches of several layers are a list of ordinary tensors [batch, heads, length, size]: the first
layer's keys, its values, the next layer's keys, and so on. They view a longer buffer. Only the
newest views of a buffer may append in place, and only once. Any others, whether reordered, cropped,
copied or used before, are first copied to a new buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, repeat
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor

from .attached import Attached
from .extents import all_fit
from .objects import locate

# Allocators reuse blocks of this size. A larger one would cost page faults at each step of beams.
_BLOCK_BYTES = 16 << 20


class Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    size: int


class KVBuffer:
    """Memory for `count` tensors of one shape, whose length is the capacity."""

    def __init__(self, count: int, shape: Shape, dtype: torch.dtype, device: torch.device) -> None:
        each = math.prod(shape) * dtype.itemsize
        most = max(_BLOCK_BYTES // max(each, 1), 1)
        self.capacity, self.dtype, self.row_bytes = shape.length, dtype, shape.size * dtype.itemsize
        self._blocks = [
            torch.empty((min(most, count - first), *shape), dtype=dtype, device=device)
            for first in range(0, count, most)
        ]
        self._starts = [*map(Tensor.data_ptr, self._blocks)]
        self.addresses = [
            start + index * each
            for start, block in zip(self._starts, self._blocks)
            for index in range(len(block))
        ]

    def clear_from(self, position: int) -> None:
        for block in self._blocks:
            block.narrow(3, position, self.capacity - position).zero_()

    def is_whole(self) -> bool:
        """Whether the spare capacity is still there. Its views' storage may have been resized."""
        blocks = self._blocks
        is_in_place = [*map(Tensor.data_ptr, blocks)] == self._starts
        return is_in_place and all_fit(
            blocks, map(Tensor.numel, blocks), repeat(self.dtype.itemsize)
        )

    def reorder(self, first: int, length: int, rows: Tensor) -> None:
        for block in self._blocks:
            part = block.narrow(3, first, length)
            part.copy_(part.index_select(1, rows))

    def views(self, first: int, length: int) -> list[Tensor]:
        return [
            *chain.from_iterable(each.narrow(3, first, length).unbind() for each in self._blocks)
        ]


class _Newest(NamedTuple):
    """What is noted on the first of a buffer's newest views."""

    kv_buffer: KVBuffer
    first: int
    others: list[Tensor]
    location: object  # of all the views, which a caller can change in place

    def is_of(self, held: list[Tensor]) -> bool:
        return (
            len(held) == len(self.others) + 1
            and all(map(is_, held[1:], self.others))
            and locate(held) == self.location
            and self.kv_buffer.is_whole()
        )


_newest: Attached[_Newest] = Attached()


class Room(NamedTuple):
    """The place in a buffer for some layers' caches, with their new tokens."""

    kv_buffer: KVBuffer
    first: int  # the position in the buffer at which the caches start
    shape: Shape  # with the new tokens
    to_move: Sequence[Tensor] = ()  # the old caches, of equal strides, if they lie elsewhere

    def addresses(self) -> list[int]:
        starts, offset = self.kv_buffer.addresses, self.first * self.kv_buffer.row_bytes
        return [start + offset for start in starts] if offset else starts

    def spare(self) -> int:
        return self.kv_buffer.capacity - self.first - self.shape.length

    def views(self, most: int | None = None, more: int = 0) -> list[Tensor]:
        """Returns the caches, or their last `most` positions, which become the newest views.

        They take in `more` positions of the spare capacity.
        """
        total = self.shape.length + more
        length = min(total, most or total)
        first = self.first + total - length
        views = self.kv_buffer.views(first, length)
        _newest.put(views[0], _Newest(self.kv_buffer, first, views[1:], locate(views)))
        return views


def claim_room(held: Sequence[Tensor], shape: Shape) -> Room | None:
    """Returns room for the caches to grow to this shape if they are the newest views of a buffer.

    Views can be claimed only once.
    """
    newest = _newest.take(held[0])
    if newest is None or not newest.is_of([*held]):
        return None
    kv_buffer = newest.kv_buffer
    if newest.first + shape.length <= kv_buffer.capacity:
        return Room(kv_buffer, newest.first, shape)
    return new_room(len(held), shape, kv_buffer.dtype, held[0].device, spare=True, to_move=held)


def new_room(
    count: int,
    shape: Shape,
    dtype: torch.dtype,
    device: torch.device,
    *,
    spare: bool,
    to_move: Sequence[Tensor] = (),
) -> Room:
    """Allocates room for `count` tensors. Spare capacity is an eighth, so that copies stay rare."""
    capacity = shape.length + (max(shape.length // 8, 32) if spare else 0)
    kv_buffer = KVBuffer(count, shape._replace(length=capacity), dtype, device)
    if spare:  # torch.save() writes a view's whole buffer, which must not leak what it last held.
        kv_buffer.clear_from(shape.length)
    strides = {*map(Tensor.stride, to_move)}
    if len(strides) > 1 or any(each[-1] != 1 for each in strides):
        to_move = [each.clone(memory_format=torch.contiguous_format) for each in to_move]
    return Room(kv_buffer, 0, shape, to_move)


def moved_room(held: Sequence[Tensor], shape: Shape) -> Room:
    """Returns new room for caches that are not ours, which the caller has checked.

    It has no spare capacity, since such caches mostly come from beams, and will move again.
    """
    return new_room(len(held), shape, held[0].dtype, held[0].device, spare=False, to_move=held)


def reorder(held: list[Tensor], rows: Tensor, start: int) -> bool:
    """Gives the caches those rows of their batch, in place, from position `start` on.

    It does nothing, and returns False, unless they are the newest views of a buffer.
    """
    newest = _newest.take(held[0])
    if newest is None or not newest.is_of(held):
        return False
    if count := held[0].shape[2] - start:
        newest.kv_buffer.reorder(newest.first + start, count, rows.to(held[0].device))
    _newest.put(held[0], newest)
    return True
