"""Lets PEFT's adapters work over quantized weights.

PEFT reads and writes a base layer's `weight` as floats when it adds, merges or unmerges an adapter.
So the weights are floats for the length of those calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .caller import warn_caller
from .head import Head
from .projection import Projection
from .rounding import Scheme

_taught: set[type] = set()


def is_adapter(module: nn.Module) -> bool:
    return "base_layer" in module._modules


def allows_quantized(adapter: nn.Module) -> bool:
    """Whether it only calls its base layer, as plain LoRA does. If not, it warns."""
    variants = (*getattr(adapter, "use_dora", {}).values(), *getattr(adapter, "lora_variant", ()))
    if type(adapter).__module__ == "peft.tuners.lora.layer" and not any(variants):
        return True
    warn_caller(
        "Layers whose adapter is not plain LoRA keep float16 weights in an int8 model. "
        "Merge the adapter before init_inference() to quantize them."
    )
    return False


def _over_floats(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        base = adapter.base_layer
        if not (isinstance(base, Projection) and base.is_quantized):
            return method(adapter, *args, **kwargs)
        matrix, dtype = base.matrix(), base.scale.dtype
        scheme = Scheme(base.bits, size=matrix.group_size)
        base.dequantize()
        before = base.weight.detach().clone()
        try:
            return method(adapter, *args, **kwargs)
        finally:
            if allows_quantized(adapter):
                if torch.equal(base.weight, before):
                    base.adopt(matrix, dtype)
                else:
                    base.quantize(scheme, dtype)

    return wrapper


def teach(adapter: nn.Module) -> None:
    """Makes the adapter's class see floats in a quantized base layer."""
    kind = type(adapter)
    for name in ("update_layer", "merge", "unmerge") if kind not in _taught else ():
        if hasattr(kind, name):
            setattr(kind, name, _over_floats(getattr(kind, name)))
    _taught.add(kind)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name != "base_layer" or not (isinstance(child, Projection) and child.is_quantized):
        return
    if isinstance(child, Head):  # Its adapter may also change a tied embedding.
        child.dequantize()
    else:
        teach(parent)


@functools.cache
def expect_adapters() -> None:
    """Teaches each class of adapter as it takes a quantized layer, as PEFT may come later."""
    nn.modules.module.register_module_module_registration_hook(_on_new_child)
