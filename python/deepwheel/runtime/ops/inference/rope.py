"""Rotary position embeddings (RoPE)."""

from __future__ import annotations

import torch
from torch import Tensor

from ...native.rowwise import Term, map_rows
from ...native.tensors import check_dense
from .reshaping import split_heads


def apply_rope(x: Tensor, positions: Tensor, width: int, by_halves: bool, theta: float) -> None:
    """Applies RoPE in place to the first `width` values of each head.

    `x` is [batch, heads, tokens, size], and `positions` is [batch or 1, tokens]. With `by_halves`,
    value i pairs with value i + width / 2. Otherwise adjacent values pair.
    """
    if width % 2 or not 0 < width <= x.shape[3] or not theta > 0:
        raise ValueError(
            f"rotary_dim is {width} and rope_theta {theta}. The first must be even and at most "
            f"the head size, {x.shape[3]}, and both must be positive."
        )
    rates = theta ** -(torch.arange(0, width, 2, dtype=torch.float32, device=x.device) / width)
    angles = positions[:, None, :, None] * rates
    cos, sin = [Term("positions", angles.cos())], angles.sin()
    turning = x.detach()[..., :width]
    first, second = turning.chunk(2, 3) if by_halves else (turning[..., ::2], turning[..., 1::2])
    for out, own, partner, sign in ((first, first, second, -1), (second, second, first.clone(), 1)):
        map_rows(
            [Term("input", own)],
            gain=cos,
            shift=[Term("input", partner)],
            shift_gain=[Term("positions", sin, sign)],
            out=out,
        )


def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, width: int, offset: int, heads: int, by_halves: bool, theta: float
) -> list[Tensor]:
    """Applies RoPE in place to the query and key.

    Each is [batch, tokens, heads * size] or [batch, heads, tokens, size].
    """
    named = {"query": query, "key": key}
    for name, x in named.items():
        check_dense(name, x)
    split = [x if x.dim() == 4 else split_heads(name, x, heads) for name, x in named.items()]
    if split[0].shape[2:] != split[1].shape[2:]:
        raise ValueError(
            f"query is {tuple(query.shape)}, and key {tuple(key.shape)} does not match."
        )
    for x in split:
        apply_rope(
            x, offset + torch.arange(x.shape[2], device=x.device)[None], width, by_halves, theta
        )
    return [query, key]
