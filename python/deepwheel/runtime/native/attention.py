"""Decoding attention: a few new tokens attend to a KV cache, and are appended to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments
from .abi import Qkv
from .kv_cache import Shape, claim_room, moved_room, new_room
from .rowwise import Norm

KVCache = tuple[Tensor, Tensor]

# The words of a dw_tokens that differ from token to token. A dw_view starts with its address.
_MOVING = [abi.TOKENS.offset_of(name) // 8 for name in ("past", "cos", "sin")]


class Heads(NamedTuple):
    """An attention's heads and its options, as in dw_heads."""

    queries: int
    keys: int
    size: int
    scale: float
    soft_cap: float = 0.0
    window: int = 0
    layout: Qkv = Qkv.QKV_APART
    rotates_pairs: bool = False
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def packed(self) -> bytes:
        norms = {
            "query_norm": self.query_norm.packed() if self.query_norm else b"",
            "key_norm": self.key_norm.packed() if self.key_norm else b"",
        }
        return abi.HEADS.pack(**{**self._asdict(), **norms})


class Tokens(NamedTuple):
    """The new tokens of a call, with their mask and RoPE tables, as in dw_tokens.

    The caller has checked the tensors, and that the tables' last dimension is contiguous.
    """

    batch: int
    length: int
    past: int
    is_causal: bool
    mask: Tensor | None = None
    rotary_size: int = 0
    cos: Tensor | None = None
    sin: Tensor | None = None

    def packed(self, cache_type: torch.dtype, to_move: Sequence[Tensor] = ()) -> bytes:
        return abi.TOKENS.pack(
            batch=self.batch,
            count=self.length,
            past=self.past,
            is_causal=self.is_causal,
            cache_type=arguments.CODES[cache_type],
            mask=arguments.view(self.mask),
            rotary_size=self.rotary_size,
            cos=arguments.view(self.cos),
            sin=arguments.view(self.sin),
            old_strides=abi.three_integers(*to_move[0].stride()[:3]) if to_move else b"",
        )

    def packed_steps(
        self, count: int, cache_type: torch.dtype, to_move: Sequence[Tensor] = ()
    ) -> list[bytes]:
        """Packs this single token, and those after it, for which its mask and tables go on."""
        steps = [self.packed(cache_type, to_move)]
        if count > 1:
            strides = [
                0 if table is None else table.shape[-1] * table.element_size()
                for table in (self.cos, self.sin)
            ]
            moves = [*zip(_MOVING, (1, *strides))]
            step = bytearray(steps[0])
            words = memoryview(step).cast("q")
            for _ in range(1, count):
                for index, stride in moves:
                    words[index] += stride
                steps.append(bytes(step))
        return steps


def attend(
    qkv: Tensor, heads: Heads, tokens: Tokens, pair: KVCache | None
) -> tuple[Tensor, KVCache]:
    """Returns the attention output and the extended KV cache.

    `qkv` is [batch, length, (queries + 2 * keys) * size].
    """
    qkv = qkv.contiguous()
    out = qkv.new_empty((tokens.batch, tokens.length, heads.queries * heads.size))
    shape = Shape(tokens.batch, heads.keys, tokens.past + tokens.length, heads.size)
    if pair:
        room = claim_room(pair, shape) or moved_room(pair, shape)
    else:
        room = new_room(2, shape, qkv.dtype, qkv.device, spare=True)
    keys, values = room.addresses()
    old_keys, old_values = map(arguments.address, room.to_move or (None, None))
    cache = abi.KV_CACHE.pack(
        keys=keys,
        values=values,
        capacity=room.kv_buffer.capacity,
        old_keys=old_keys,
        old_values=old_values,
        tokens=0,
    )
    job = abi.ATTENTION.pack(
        heads=heads.packed(),
        tokens=tokens.packed(room.kv_buffer.dtype, room.to_move),
        cache=cache,
        input=arguments.values(qkv),
        output=arguments.values(out),
    )
    arguments.call("dw_attend", job, qkv.device)
    new_keys, new_values = room.views()
    return out, (new_keys, new_values)
