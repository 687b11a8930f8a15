"""Finds the modules of a model that can be made faster."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..native.abi import Function
from . import leaves
from .classes import become
from .families import ACTIVATIONS, FAMILIES, stock_name
from .layers import FusedLayer


def fusable_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if stock_name(module) in FAMILIES]


def _inject_leaves(root: nn.Module, int8: bool) -> None:
    for module in root.modules():
        name = stock_name(module)
        if name in ("Linear", "Conv1D") and "weight" in module._parameters:
            become(module, leaves.Projection)
            assert isinstance(module, leaves.Projection)
            if int8:
                module.quantize()
            module.arrange()
        elif name == "LlamaRMSNorm":
            become(module, leaves.RmsNorm)
        elif ACTIVATIONS.get(name) is Function.GELU_TANH:
            become(module, leaves.GeluTanh)


@contextmanager
def sparing_half_weights(model: nn.Module) -> Iterator[None]:
    """Hides GPT-2's 16-bit matrices from a conversion to float32, as integers.

    Speech apps round their model to float16 and then ask for float32. Widening the weights as they
    are read gives the same results from half the bytes.
    """
    parts = (part for layer in fusable_layers(model) for part in layer.modules())
    matrices: list[Any] = [part for part in parts if stock_name(part) == "Conv1D"]
    spared = {part: part.weight.dtype for part in matrices if part.weight.dtype in leaves.HALVES}
    for part in spared:
        part.weight.requires_grad_(False).data = part.weight.data.view(torch.int16)
    try:
        yield
    finally:
        for part, dtype in spared.items():
            part.weight.data = part.weight.data.view(dtype)


def inject(model: nn.Module, mark: type, int8: bool = False) -> None:
    """Each fused layer also becomes an instance of `mark`. Injecting twice is harmless."""
    model.requires_grad_(False)
    for layer in fusable_layers(model):
        _inject_leaves(layer.eval(), int8)
        become(layer, FusedLayer, mark)
        assert isinstance(layer, FusedLayer)
        layer.start(followers=())

    for module in model.modules():
        children = dict(module.named_children())
        if isinstance(module, nn.ModuleList):
            fused = [each for each in children.values() if isinstance(each, FusedLayer)]
            if fused:
                fused[0].start(followers=fused[1:])
        if "lm_head" in children:
            _inject_leaves(children["lm_head"], int8=False)
        if stock_name(module) == "LlamaModel":
            _inject_leaves(children["norm"], int8=False)
        if "wpe" in children and stock_name(children["wpe"]) == "Embedding":
            become(children["wpe"], leaves.Positions)
