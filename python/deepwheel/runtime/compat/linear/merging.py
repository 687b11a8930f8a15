"""Adds a layer's adapter to its dequantized base weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...native import memory
from ...quantized.matmul import TILE_VALUES, Matrix, floats_of, rows_of
from .kinds import adapters_of
from .weights import Layout, is_transposed, stored, whole_weight

Factors = Sequence[Tensor]  # two whose product has the weight's shape, or none


def factors_of(adapters: Sequence[Tensor], scale: float, transposed: bool) -> Factors:
    """Returns the float32 factors of what LoRA's A and B add to a weight."""
    if not adapters:
        return ()
    down, up = adapters[0].float(), adapters[1].float() * scale
    return (down.mT, up.mT) if transposed else (up, down)


def own_factors(layer: Any, adapters: Sequence[Tensor] = ()) -> Factors:
    """Returns a layer's factors, from whole copies of its adapters if those are given."""
    scale = vars(layer).get("lora_scaling_factor", 0)
    return factors_of(adapters or adapters_of(layer), scale, is_transposed(layer))


@torch.no_grad()
def merged(base: Matrix, factors: Factors, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Returns the sum, rounded once. Only a tile of it is ever held in float32."""
    device = base.device if isinstance(base, Tensor) else base.packed.data.device
    experts, (height, width) = math.prod(shape[:-2]), shape[-2:]
    out = torch.empty((experts, height, width), dtype=dtype, device=device)
    stacks = [each.to(device).reshape(experts, *each.shape[-2:]) for each in factors]
    step = max(1, TILE_VALUES["cpu" if out.is_cpu else "other"] // max(1, width))
    with torch.autocast(device.type, enabled=False):
        for expert in range(experts):
            for first in range(0, height, step):
                rows = slice(first, min(first + step, height))
                tile = rows_of(base, expert * height + first, rows.stop - first)
                tile = floats_of(tile, torch.float32)
                if stacks:
                    tile = tile.addmm(stacks[0][expert, rows], stacks[1][expert])
                out[expert, rows] = tile
    memory.give_back_if_grown()
    return out.view(*shape)


def device_of(layer: Any) -> torch.device:
    """Returns where the layer computes. An offloaded base is elsewhere."""
    return [*layer.parameters()][-1].device  # type: ignore[no-any-return]


def merged_weight(layer: Any) -> Tensor:
    """Returns the float weight that a layer stands for. Every rank of a sharded one must call."""
    if hasattr(weight := stored(layer), "ds_id") and not weight.numel():
        raise ValueError("ZeRO-3 has partitioned the base. Use deepspeed.zero.GatheredParameters.")
    base, factors = whole_weight(layer, device_of(layer)), own_factors(layer)
    return merged(base, factors, Layout.of(layer).shape, layer.dtype)


def plain_layer(layer: Any) -> torch.nn.Module:
    """Returns an nn.Linear, or the Conv1D that the layer came from, which computes the same."""
    weight = torch.nn.Parameter(merged_weight(layer), requires_grad=False)
    with torch.device("meta"):
        if is_transposed(layer):
            from transformers.pytorch_utils import Conv1D

            plain = Conv1D(*weight.shape[::-1])
        else:
            plain = torch.nn.modules.Linear(weight.shape[1], weight.shape[0])
    plain.weight, plain.bias = weight, layer.bias if isinstance(layer.bias, Tensor) else None
    return plain.train(layer.training)  # type: ignore[no-any-return]
