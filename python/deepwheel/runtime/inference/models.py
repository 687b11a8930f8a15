"""Finds the modules of a model that can be made faster, and injects them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..native.abi import Function
from . import adapters, leaves, saving
from .arithmetic import ACTIVATIONS, LINEARS, NORMS, stock_name
from .calibration import input_energies
from .classes import Injected, become
from .generation import Generating
from .head import Head
from .projection import Projection, transpose_in_memory
from .registry import family_of_layer, family_of_stack
from .rounding import Scheme
from .stack import Layer, Stack

_HEADS = ("lm_head", "embed_out", "proj_out")


def known_layers(model: nn.Module) -> list[nn.Module]:
    return [*filter(family_of_layer, model.modules())]


def _own_modules(root: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules under `root`, less the weights that an adapter has added."""
    yield root
    children = [root.get_submodule("base_layer")] if adapters.is_adapter(root) else root.children()
    for child in children:
        yield from _own_modules(child)


def _inject_leaves(root: nn.Module) -> None:
    for module in _own_modules(root):
        name = stock_name(module)
        if name in LINEARS and "weight" in module._parameters and not isinstance(module, Head):
            become(module, Projection)
        elif name in NORMS and NORMS[name].function is Function.RMS_NORM:
            become(module, leaves.RmsNorm)
        elif ACTIVATIONS.get(name) is Function.GELU_TANH:
            become(module, leaves.GeluTanh)


def _generates(module: nn.Module) -> bool:
    can_generate = hasattr(type(module), "_get_logits_processor")
    return can_generate and any(name in _HEADS for name in module._modules)


def inject(model: nn.Module, *marks: type) -> bool:
    """Changes only classes, and returns whether any layer is known. Twice is harmless.

    Each layer also becomes an instance of the marks.
    """
    if not (layers := known_layers(model)):
        return False
    saving.save_plainly()
    for layer in layers:
        _inject_leaves(layer)
        become(layer, Layer, *marks)
    for module in model.modules():
        for name, child in module.named_children():
            if name in _HEADS or (family_of_stack(module) and stock_name(child) in NORMS):
                _inject_leaves(child)
            elif name == "wpe" and stock_name(child) == "Embedding":
                become(child, leaves.Positions)
        if family_of_stack(module):
            become(module, Stack)
        elif stock_name(module) and _generates(module):
            become(module, Generating)
    return True


def _final_gain(model: nn.Module, inputs: int) -> Tensor | None:
    """Returns the gain of the norm that ends the model's last stack, if it has that width."""
    stacks = filter(family_of_stack, model.modules())
    norms = [child for each in stacks for child in each.children() if stock_name(child) in NORMS]
    gain = getattr(norms[-1], "weight", None) if norms else None
    if not isinstance(gain, Tensor) or gain.shape != (inputs,):
        return None
    return gain + NORMS[stock_name(norms[-1])].gain_offset


def _quantize_heads(model: nn.Module) -> None:
    embeddings = {each.weight: each for each in model.modules() if isinstance(each, nn.Embedding)}
    for owner in [*model.modules()]:
        # With more than 1, older models multiply by the head's weights themselves.
        if getattr(vars(owner).get("config"), "pretraining_tp", 1) > 1:
            continue
        for child in map(owner._modules.get, _HEADS):
            head: Any = child[-1] if isinstance(child, nn.Sequential) and len(child) else child
            if isinstance(head, Projection) and isinstance(head, nn.Linear) and not head.bits:
                become(head, Head)
                if isinstance(head, Head):
                    gain = _final_gain(owner, head.weight.shape[1])
                    head.quantize_as_head(embeddings.get(head.weight), gain)


def quantize(model: nn.Module, scheme: Scheme) -> None:
    """Rounds the matrices of the injected layers and of the output head, one after another."""
    adapters.expect_adapters()
    energies = input_energies(model) if scheme.bits == 4 else {}
    for layer in known_layers(model):
        modules = [*_own_modules(layer)]
        wrappers = [*filter(adapters.is_adapter, modules)]
        floats = [each.base_layer for each in wrappers if not adapters.allows_quantized(each)]
        for wrapper in wrappers:
            adapters.teach(wrapper)
        for module in modules:
            if isinstance(module, Projection) and module not in floats:
                module.quantize(scheme, energies=energies.get(module))
    _quantize_heads(model)


@contextmanager
def injected_for_now(model: nn.Module) -> Iterator[None]:
    """Injects a model that is being trained, and then leaves it just as it was."""
    plain = [each for each in model.modules() if not isinstance(each, Injected)]
    inject(model)
    layers = (each for each in plain if isinstance(each, Projection))
    weights = [each.weight for each in layers if not isinstance(each, nn.Linear)]
    originals = {weight: weight.data for weight in weights}  # which may view an optimizer's buffer
    try:
        for weight in originals:
            transpose_in_memory(weight)
        yield
    finally:
        for weight, values in originals.items():
            weight.data = values
        for module in plain:
            if isinstance(module, Injected):
                vars(module).pop("_deepwheel", None)
                become(module, None)
