"""DeepSpeed's random_ltd op (random layerwise token dropping).

It uses plain torch, since it only moves values and is limited by memory bandwidth.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..native.tensors import (
    check_index_range,
    check_shape,
    check_typed,
    check_writable,
    with_memory,
)


def _check_indices(indices: Tensor, dimensions: int, length: int) -> None:
    check_typed("indices", indices, torch.int32, torch.int64)
    if indices.dim() != dimensions:
        raise ValueError(f"indices has {indices.dim()} dimensions, but must have {dimensions}.")
    check_index_range("indices", indices, length)


def _places(activations: Tensor, indices: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Returns the index of the chosen tokens in the first two dimensions of `activations`.

    `indices` is [batch, kept].
    """
    if with_memory("activations", activations).dim() != 3:
        raise ValueError(f"activations has {activations.dim()} dimensions, but must have 3.")
    batch, length = activations.shape[:2] if batch_first else activations.shape[1::-1]
    _check_indices(indices, 2, length)
    check_shape("indices", indices, batch, indices.shape[1])
    rows = torch.arange(batch, device=activations.device)[:, None]
    tokens = indices.to(activations.device, torch.int64)
    return (rows, tokens) if batch_first else (tokens.t(), rows.t())


def token_sort_(indices: Tensor, original_tokens: int) -> Tensor:
    _check_indices(indices, 3, original_tokens)
    return indices.copy_(indices.sort().values)


def token_gather(activations: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    places = _places(activations, indices, batch_first)
    return activations.detach()[places].contiguous()


def token_scatter_(activations: Tensor, part: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    places = _places(activations, indices, batch_first)
    check_typed("layer_activations", part, activations.dtype)
    tokens = places[1] if batch_first else places[0]
    check_shape("layer_activations", part, *tokens.shape, activations.shape[2])
    check_writable("activations", activations)
    if not indices.sort().values.diff().all():
        raise ValueError("indices names a token twice, so one of its values would be lost.")
    activations.detach()[places] = part.detach()
    return activations


def _length_of(mask: Tensor) -> int:
    if with_memory("the mask", mask).dim() != 4 or mask.shape[2] != mask.shape[3]:
        raise ValueError(
            f"The mask has shape {tuple(mask.shape)}, but must be [batch, 1, length, length]."
        )
    return mask.shape[3]


def mask_gather_gpt(mask: Tensor, length: int) -> Tensor:
    if not 0 <= length <= _length_of(mask):
        raise IndexError(f"The length is {length}, but the mask has {mask.shape[3]} tokens.")
    return mask[:, :, :length, :length].clone(memory_format=torch.contiguous_format)


def mask_gather_bert(mask: Tensor, indices: Tensor) -> Tensor:
    """Gathers the mask of the kept tokens for each layer.

    `indices` is [layers, batch, kept], and the result is [layers, batch, 1, kept, kept].
    """
    _check_indices(indices, 3, _length_of(mask))
    check_shape("indices", indices, len(indices), len(mask), indices.shape[2])
    tokens = indices.to(mask.device, torch.int64)[:, :, None]
    rows = torch.arange(len(mask), device=mask.device).view(-1, 1, 1, 1)
    heads = torch.arange(mask.shape[1], device=mask.device).view(-1, 1, 1)
    return mask[rows, heads, tokens[..., None], tokens[..., None, :]]
