"""Decoding attention: a few new tokens attend to a KV cache, and are appended to it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments
from .kv_cache import KVBuffer, KVCache, claim_buffer


class Heads(NamedTuple):
    """The query and key/value head counts, the head size, and the scale of the attention scores."""

    queries: int
    keys: int
    size: int
    scale: float

    def packed(self) -> bytes:
        return abi.HEADS.pack(
            queries=self.queries, keys=self.keys, size=self.size, scale=self.scale
        )


class Tokens(NamedTuple):
    """The new tokens of a call, with their mask and RoPE tables, as in dw_tokens.

    The caller has checked the tensors, and that their last dimension is contiguous.
    """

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
    """Returns a KV buffer with room for the new tokens, and any old cache to copy into it first.

    `dtype` applies only if there is no cache yet.
    """
    if pair is None:
        return KVBuffer(tokens.cache_shape(heads), dtype, device), None
    if kv_buffer := claim_buffer(pair, tokens.total):
        return kv_buffer, None
    keys, values = map(arguments.dense_rows, pair)
    return KVBuffer(tokens.cache_shape(heads), keys.dtype, device), (keys, values)


def attend(
    qkv: Tensor, heads: Heads, tokens: Tokens, pair: KVCache | None
) -> tuple[Tensor, KVCache]:
    """Returns the attention output and the extended KV cache.

    `qkv` is [batch, length, (queries + 2 * keys) * size].
    """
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
