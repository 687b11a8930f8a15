"""The BERT layer's settings and weights, and the checks of its inputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..native.tensors import (
    DeviceError,
    broadcast,
    check_beside,
    check_dense,
    check_shape,
    check_typed,
)


@dataclass(frozen=True)
class Settings:
    heads: int
    attention_dropout: float
    hidden_dropout: float
    eps: float
    seed: int
    is_pre_norm: bool
    # Each of these saves memory by recomputing an activation in backward.
    redoes_attention_dropout: bool
    redoes_norms: bool
    redoes_gelu: bool

    def __post_init__(self) -> None:
        # -1 is what DeepSpeed's config has for a ratio that was not given.
        for ratio in (self.attention_dropout, self.hidden_dropout):
            if not (0 <= ratio <= 1 or ratio == -1):
                raise ValueError(f"A dropout ratio is {ratio}, but must be between 0 and 1.")


class Weights(NamedTuple):
    """A layer's parameters, with DeepSpeed's names and in its order."""

    attn_qkvw: Tensor
    attn_qkvb: Tensor
    attn_ow: Tensor
    attn_ob: Tensor
    attn_nw: Tensor  # the norm between attention and the MLP
    attn_nb: Tensor
    inter_w: Tensor
    inter_b: Tensor
    output_w: Tensor
    output_b: Tensor
    norm_w: Tensor  # the first norm with pre-norm, and otherwise the last
    norm_b: Tensor


def checked_weights(weights: Weights, x: Tensor, heads: int) -> Weights:
    """Checks the weights' devices, dtypes and shapes against the input. Returns them contiguous."""
    check_dense("the input", x)
    if x.dim() != 3 or heads < 1 or x.shape[-1] % heads or not x.shape[-1]:
        raise ValueError(
            f"The input has shape {tuple(x.shape)}, but must be [batch, length, hidden_size], "
            f"with a hidden_size that the {heads} heads divide."
        )
    for name, tensor in weights._asdict().items():
        check_beside(name, tensor, x)
        if tensor.dtype != x.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but the input is {x.dtype}. Convert one.")
    width, inner = x.shape[-1], weights.inter_b.numel()
    shapes = {
        "attn_qkvw": (3 * width, width),
        "attn_qkvb": (3 * width,),
        "attn_ow": (width, width),
        "inter_w": (inner, width),
        "inter_b": (inner,),
        "output_w": (width, inner),
    }
    for name, tensor in weights._asdict().items():
        check_shape(name, tensor, *shapes.get(name, (width,)))
    return Weights(*(each.contiguous() for each in weights))


def checked_mask(mask: Tensor | None, x: Tensor, heads: int) -> Tensor | None:
    """Checks an additive attention mask. Returns it in four dimensions and the input's dtype."""
    if mask is None:
        return None
    # A tokenizer's ones and zeros, if added, would mask nothing.
    check_typed("attention_mask", mask, torch.float32, torch.float16, torch.bfloat16)
    if mask.device != x.device:
        raise DeviceError(f"attention_mask is on {mask.device}, but the input is on {x.device}.")
    batch, length, _ = x.shape
    if mask.dim() in (2, 3):
        mask = mask[:, None, None] if mask.dim() == 2 else mask[:, None]
    broadcast("attention_mask", mask, (batch, heads, length, length))
    return mask.to(x.dtype).view(*[1] * (4 - mask.dim()), *mask.shape)
