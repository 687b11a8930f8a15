"""Attention of a few new tokens to a cache."""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from . import packing
from .kv_cache import Pair, Room, room_after

MAX_HEAD_SIZE = 256

_COUNTS = struct.Struct("=5q")


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    scale: float

    def packed(self) -> bytes:
        return struct.pack("=3qd", *self)


class Tokens(NamedTuple):
    """As dw_tokens. The caller has checked the tensors, and that their rows are dense."""

    batch: int
    length: int
    past: int
    is_causal: bool
    mask: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None

    @property
    def total(self) -> int:
        return self.past + self.length

    def cache_shape(self, heads: Heads) -> tuple[int, ...]:
        return self.batch, heads.keys, self.total, heads.size

    def packed(self, cache_type: torch.dtype, to_move: Pair | None) -> bytes:
        counts = _COUNTS.pack(*self[:4], packing.CODES[cache_type])
        return counts + b"".join(map(packing.view, (*self[4:], *(to_move or (None, None)))))


def find_room(
    pair: Pair | None, tokens: Tokens, heads: Heads, dtype: torch.dtype, device: torch.device
) -> tuple[Room, Pair | None]:
    """Where the new tokens go, and what has to move there first. `dtype` is for a new cache."""
    if pair is None:
        return Room(tokens.cache_shape(heads), dtype, device), None
    if room := room_after(pair, tokens.total):
        return room, None
    keys, values = map(packing.dense_rows, pair)
    return Room(tokens.cache_shape(heads), keys.dtype, device), (keys, values)


def attend(qkv: Tensor, heads: Heads, tokens: Tokens, pair: Pair | None) -> tuple[Tensor, Pair]:
    """From [batch, count, (queries + 2 * keys) * size], the context and the longer cache."""
    qkv = qkv.contiguous()
    out = qkv.new_empty((tokens.batch, tokens.length, heads.queries * heads.size))
    room, to_move = find_room(pair, tokens, heads, qkv.dtype, qkv.device)
    arguments = heads.packed() + tokens.packed(room.dtype, to_move) + room.packed
    packing.call("dw_attend", arguments + packing.values(qkv) + packing.values(out), qkv.device)
    return out, room.pair(tokens.cache_shape(heads))
