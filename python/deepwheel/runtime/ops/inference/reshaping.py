"""Reshapes and pads tensors for DeepSpeed's attention in diffusion models. It only moves data."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...native.tensors import with_memory

_PADDED_KEYS = 128


def split_heads(name: str, x: Tensor, heads: int) -> Tensor:
    """Views [batch, tokens, heads * size] as [batch, heads, tokens, size]."""
    if with_memory(name, x).dim() != 3 or heads < 1 or x.shape[2] % heads:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}, but must be [batch, tokens, {heads} heads * size]."
        )
    return torch.unflatten(x, 2, (heads, x.shape[2] // heads)).transpose(1, 2)


def _padded(x: Tensor, tokens: int) -> Tensor:
    size = x.shape[-1]
    if size > 128 or x.shape[-2] > tokens:
        raise ValueError(
            f"Padding takes heads of up to 128 values and up to {_PADDED_KEYS} keys, "
            f"not {tuple(x.shape)}."
        )
    wider = 32 if size < 32 else 64 if size < 64 else 128
    return pad(x, (0, wider - size, 0, tokens - x.shape[-2])).contiguous()


def add_padding(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    for name, x in (("query", query), ("key", key), ("value", value)):
        with_memory(name, x)
    return [
        _padded(query, query.shape[-2]),
        _padded(key, _PADDED_KEYS),
        _padded(value, _PADDED_KEYS),
    ]


def pad_transform(
    query: Tensor, key: Tensor, value: Tensor, heads: int, padding: bool
) -> list[Tensor]:
    named = {"query": query, "key": key, "value": value}
    split = [split_heads(name, x, heads) for name, x in named.items()]
    return add_padding(*split) if padding else [each.contiguous() for each in split]


def split_for_flash_attention(qkv: Tensor, heads: int) -> Tensor:
    """Rearranges fused QKV as [3, batch, heads, tokens, size].

    The head size is padded unless it is a multiple of 64.
    """
    split = torch.unflatten(split_heads("the output", qkv, 3 * heads), 1, (3, heads)).transpose(
        0, 1
    )
    return _padded(split, split.shape[-2]) if split.shape[-1] % 64 else split.contiguous()
