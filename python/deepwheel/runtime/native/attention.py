"""Attention of a few new tokens to a cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments
from .kv_cache import KVBuffer, KVCache, claim_buffer


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    scale: float

    def packed(self) -> bytes:
        return abi.HEADS.pack(
            queries=self.queries, keys=self.keys, size=self.size, scale=self.scale
        )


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

    def packed(self, cache_type: torch.dtype, to_move: KVCache | None) -> bytes:
        old_keys, old_values = to_move or (None, None)
        return abi.TOKENS.pack(
            batch=self.batch,
            count=self.length,
            past=self.past,
            is_causal=self.is_causal,
            cache_type=arguments.CODES[cache_type],
            mask=arguments.view(self.mask),
            cos=arguments.view(self.cos),
            sin=arguments.view(self.sin),
            old_keys=arguments.view(old_keys),
            old_values=arguments.view(old_values),
        )


def find_buffer(
    pair: KVCache | None, tokens: Tokens, heads: Heads, dtype: torch.dtype, device: torch.device
) -> tuple[KVBuffer, KVCache | None]:
    """Where the new tokens go, and what has to move there first. `dtype` is for a new cache."""
    if pair is None:
        return KVBuffer(tokens.cache_shape(heads), dtype, device), None
    if kv_buffer := claim_buffer(pair, tokens.total):
        return kv_buffer, None
    keys, values = map(arguments.dense_rows, pair)
    return KVBuffer(tokens.cache_shape(heads), keys.dtype, device), (keys, values)


def attend(
    qkv: Tensor, heads: Heads, tokens: Tokens, pair: KVCache | None
) -> tuple[Tensor, KVCache]:
    """From [batch, count, (queries + 2 * keys) * size], the context and the longer cache."""
    qkv = qkv.contiguous()
    out = qkv.new_empty((tokens.batch, tokens.length, heads.queries * heads.size))
    kv_buffer, to_move = find_buffer(pair, tokens, heads, qkv.dtype, qkv.device)
    job = abi.ATTENTION.pack(
        heads=heads.packed(),
        tokens=tokens.packed(kv_buffer.dtype, to_move),
        cache=kv_buffer.packed,
        input=arguments.values(qkv),
        output=arguments.values(out),
    )
    arguments.call("dw_attend", job, qkv.device)
    return out, kv_buffer.pair(tokens.cache_shape(heads))
