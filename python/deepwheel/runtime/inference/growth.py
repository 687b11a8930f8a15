"""Finds room for a call's new keys and values, and says where it is as native code wants it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..native import abi
from ..native.extents import all_fit, span
from ..native.kv_cache import Room, Shape, claim_room, moved_room, new_room
from ..native.tensors import DTYPE_CODES, check_if_dense
from .numbering import numbered
from .reasons import Routine, Unfit

_FORM = attrgetter("shape", "dtype", "device", "layout")

Item = TypeVar("Item")


class Group(NamedTuple):
    """The layers whose caches have one shape, and so share a buffer."""

    heads: int
    size: int
    window: int
    places: list[int]  # of its tensors in the cache's flat list


@functools.lru_cache(maxsize=64)
def _groups(
    shapes: tuple[tuple[int, int], ...], windows: tuple[int, ...]
) -> tuple[list[Group], list[int]]:
    """Returns the groups, and the number of each layer's."""
    keys, numbers = numbered((*shape, window) for shape, window in zip(shapes, windows))
    groups = [Group(*key, []) for key in keys]
    for layer, number in enumerate(numbers):
        groups[number].places.extend((2 * layer, 2 * layer + 1))
    return groups, numbers


def check_shape(
    tensor: Tensor, batch: int, heads: int, size: int, length: int | None = None
) -> None:
    shape = tensor.shape
    if len(shape) != 4 or shape != (batch, heads, shape[2] if length is None else length, size):
        raise ValueError(
            f"The cache has shape {tuple(shape)}, but this model and a batch of {batch} need "
            f"({batch}, {heads}, {length or 'length'}, {size}). Pass the cache that came from this "
            "model and these sequences, or none."
        )


def check_foreign(held: Sequence[Tensor], shape: Shape, device: torch.device) -> None:
    """Raises unless native code can read these caches, which are not ours, as that shape."""
    first = held[0]
    if {*map(_FORM, held)} != {(shape, first.dtype, device, torch.strided)}:
        for each in held:
            check_shape(each, shape.batch, shape.heads, shape.size, shape.length)
        raise Routine("its cache has several types, as under autocast, or is on another device")
    if first.dtype not in DTYPE_CODES:
        raise Unfit(f"its cache is {first.dtype}")
    reach = max(span(shape, strides) for strides in {*map(Tensor.stride, held)})
    if not all_fit(held, repeat(reach), repeat(first.dtype.itemsize)):
        check_if_dense("The cache", held)


class Growth:
    """The room for every layer's KV cache, with a call's new tokens."""

    def __init__(
        self,
        held: list[Tensor],
        shapes: tuple[tuple[int, int], ...],
        windows: tuple[int, ...],
        hidden: Tensor,
        dtype: torch.dtype,
        is_kept: bool,
    ) -> None:
        """`dtype` is for a cache that is still empty. One that is not kept needs little memory."""
        self.groups, self.group_of_layer = _groups(shapes, windows)
        self.rooms: list[Room] = []
        self._is_shared = not (held or is_kept)
        (batch, count, _), device = hidden.shape, hidden.device
        for heads, size, _, places in self.groups:
            if not held:
                tensors, shape = (
                    2 if self._is_shared else len(places),
                    Shape(batch, heads, count, size),
                )
                self.rooms.append(new_room(tensors, shape, dtype, device, spare=is_kept))
                continue
            own = held if len(places) == len(held) else [held[place] for place in places]
            check_shape(own[0], batch, heads, size)
            past = own[0].shape[2]
            shape = Shape(batch, heads, past + count, size)
            if own[0].device != device or not (room := claim_room(own, shape)):
                check_foreign(own, shape._replace(length=past), device)
                room = moved_room(own, shape)
            self.rooms.append(room)

    def _in_order(self, of_groups: list[list[Item]]) -> list[Item]:
        if len(of_groups) == 1:
            return of_groups[0]
        places = {
            place: item
            for group, items in zip(self.groups, of_groups)
            for place, item in zip(group.places, items)
        }
        return [places[place] for place in range(len(places))]

    def spare(self) -> int:
        """Returns how many single tokens can follow before a cache must move, or a window slide."""
        return min(
            min(room.spare(), group.window + 1 - room.shape.length)
            if group.window
            else room.spare()
            for group, room in zip(self.groups, self.rooms)
        )

    def views(self, more: int = 0) -> list[Tensor]:
        """Returns the longer caches, which also have `more` tokens that followed the call's.

        They hold the new tokens once the program has run.
        """
        pairs = zip(self.groups, self.rooms)
        return self._in_order([room.views(group.window, more) for group, room in pairs])

    def packed(self, is_moved: bool) -> bytes:
        """Packs each layer's dw_kv_cache, for a call that has one dw_tokens for each group."""
        return abi.KV_CACHE.pack_array(**self.columns(is_moved), tokens=self.group_of_layer)

    def columns(self, is_moved: bool = False) -> dict[str, list[int]]:
        """Returns the fields of each layer's dw_kv_cache, all but `tokens`."""
        places, olds, capacities = [], [], []
        for group, room in zip(self.groups, self.rooms):
            count = len(group.places)
            places.append(room.addresses() * (count // 2 if self._is_shared else 1))
            olds.append([*map(Tensor.data_ptr, () if is_moved else room.to_move)] or [0] * count)
            capacities.append([room.kv_buffer.capacity] * count)
        new, old = self._in_order(places), self._in_order(olds)
        return {
            "keys": new[::2],
            "values": new[1::2],
            "capacity": self._in_order(capacities)[::2],
            "old_keys": old[::2],
            "old_values": old[1::2],
        }
