"""Makes PEFT's own layers train over our quantized ones, and merge into them."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
from torch import nn

from ..patching import Function, wrap
from . import experts
from .exports import make_experts_plain
from .kinds import layers_of
from .merging import device_of, merged_weight, plain_layer
from .weights import Layout, is_transposed


def _merge_into_floats(merge: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Dequantizes the base first. Quantizing the sum would round most of the adapter away."""
    inner = wrapper
    while hasattr(inner.base_layer, "base_layer"):
        inner = inner.base_layer
    if base := layers_of(inner.base_layer).get(""):
        if is_transposed(base) and not hasattr(wrapper, "fan_in_fan_out"):
            raise ValueError(f"{type(wrapper).__module__} cannot merge into a Conv1D. Use LoRA.")
        inner.base_layer = plain_layer(base)
        for each in wrapper.modules() if is_transposed(base) else ():
            if hasattr(each, "fan_in_fan_out"):
                each.fan_in_fan_out = True
    return merge(wrapper, *args, **kwargs)


def _blank(stack: Any) -> nn.Parameter:
    """Returns a parameter like the plain model's, in the memory of one value."""
    one = torch.zeros((), dtype=stack.dtype, device=device_of(stack))
    return nn.Parameter(one.expand(Layout.of(stack).shape), requires_grad=False)


def _put(owner: nn.Module, name: str, value: nn.Module | nn.Parameter) -> None:
    delattr(owner, name)
    setattr(owner, name, value)


def _inject(inject: Function, tuner: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows PEFT the experts as parameters, which it looks for, and dequantizes those it takes."""
    stacks = [
        (owner, name, child)
        for owner in model.modules()
        for name, child in owner.named_children()
        if isinstance(child, experts.STACKS)
    ]
    for owner, name, stack in stacks:
        _put(owner, name, _blank(stack))
    try:
        return inject(tuner, model, *args, **kwargs)
    finally:
        for each in stacks:
            _put(*each)
        wrappers = (each for each in model.modules() if hasattr(each, "parameter_name"))
        taken = {each.get_base_layer() for each in wrappers} & {owner for owner, *_ in stacks}
        for owner in taken:
            make_experts_plain(owner)
        if taken:
            warnings.warn(
                "PEFT adapts experts only as floats, so these have been dequantized. To keep them "
                "quantized, give Init a LoRAConfig in place of PEFT's.",
                stacklevel=1,
            )


def patch(peft: Any) -> None:
    wrap(peft.tuners.tuners_utils.BaseTuner, "inject_adapter")(_inject)
    kinds = [peft.tuners.tuners_utils.BaseTunerLayer]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
        if "merge" in vars(kind):
            wrap(kind, "merge")(_merge_into_floats)

    def dequantize(original: Function, module: Any) -> Any:
        if not layers_of(module).get(""):
            return original(module)
        return merged_weight(module).t() if is_transposed(module) else merged_weight(module)

    for name, each in [*sys.modules.items()]:  # DoRA calls it, for one.
        if name.startswith("peft.") and "dequantize_module_weight" in vars(each):
            wrap(each, "dequantize_module_weight")(dequantize)
