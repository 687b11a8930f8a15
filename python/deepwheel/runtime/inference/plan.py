"""A layer's weights, packed for native code, and the check that they are still there."""

from __future__ import annotations

import operator
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..native import arguments, decoder, executor
from ..native.attention import Heads
from ..native.extents import storage_sizes
from ..native.tensors import check_if_dense, is_plain
from .classes import has_own_forward
from .families import FAMILIES, Unfit, stock_name

# From transformers 5, hooks from this module stay on a model once it has returned hidden states.
_RECORDER = "transformers.utils.output_capturing"

_FORM = operator.attrgetter("dtype", "shape")


def attentions_are_recorded() -> bool:
    collector = getattr(sys.modules.get(_RECORDER), "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())


def _has_hooks(module: nn.Module) -> bool:
    """Leaves out the recorder's, if it can be asked whether they are at work."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    idle = _RECORDER if hasattr(sys.modules.get(_RECORDER), "_active_collector") else None
    return any(getattr(hook, "__module__", "") != idle for hook in hooks)


class Plan(NamedTuple):
    packed: bytes
    heads: Heads
    width: int
    dtype: torch.dtype
    device: torch.device
    cache_index: int | None
    is_watched: bool  # by a hook of its own, which must see it run in its turn


def _plan(block: nn.Module) -> Plan | None:
    family = FAMILIES[stock_name(block)]
    _, *parts = block.modules()
    if any(_has_hooks(part) or has_own_forward(part) for part in parts):
        return None
    for name, weight in block.named_parameters():  # before torch makes views of them
        check_if_dense(f"{name} of an injected layer", [weight])
    try:
        layer = family.read(block)
    except Unfit:
        return None

    matrices, gain = layer.matrices(), layer.attention_norm.gain
    width = len(layer.down.weight)
    vectors = [each for norm in (layer.attention_norm, layer.mlp_norm) for each in norm[2:]]
    tensors = [each for group in (vectors, *matrices) for each in group if each is not None]
    is_fit = (
        executor.is_supported(gain.device)
        and all(each.device == gain.device and each.dtype in arguments.CODES for each in tensors)
        and all(is_plain(each, "a weight of the layer") for each in tensors)
        and all(
            each is None or (each.shape == (width,) and each.stride(0) == 1) for each in vectors
        )
        and all(matrix.is_packable() for matrix in matrices)
    )
    if not is_fit:
        return None
    try:
        decoder.workspace_bytes(layer.packed(), 1)
    except ValueError:  # such as a head that is too large for us
        return None
    index = getattr(getattr(block, family.attention), "layer_idx", None)
    is_watched = _has_hooks(block) or has_own_forward(block)
    return Plan(layer.packed(), layer.heads, width, gain.dtype, gain.device, index, is_watched)


class Planner:
    """Keeps a plan for as long as no module, hook or weight of the layer has changed or moved."""

    def __init__(self, block: nn.Module) -> None:
        modules = list(block.modules())
        self._root = block._modules
        self._children = [each._modules for each in modules if each._modules]
        self._hooks = [
            d for each in modules for d in (each._forward_pre_hooks, each._forward_hooks)
        ]
        self._attributes = [vars(each) for each in modules[1:]]
        self._parameters = [each._parameters for each in modules if each._parameters]
        self._state = self._look()
        self.plan = _plan(block)

    def weights(self) -> list[Tensor]:
        return [each for owner in self._parameters for each in owner.values() if each is not None]

    def _look(self) -> tuple[Any, ...]:
        weights = self.weights()
        return (
            [[*each.values()] for each in self._children],
            [[*each] for each in self._hooks if each],
            [each["forward"] for each in self._attributes if "forward" in each],
            [*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights), *map(_FORM, weights)],
            # A storage that was freed can come back smaller, at the same address.
            [*storage_sizes(weights), *map(Tensor.storage_offset, weights)],
        )

    def is_current(self, block: nn.Module) -> bool:
        return block._modules is self._root and self._look() == self._state
