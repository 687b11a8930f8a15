"""The fix to deepspeed.linear.Init, which builds a model with LoRA or quantized linear layers."""

from __future__ import annotations

import copy
import importlib.util
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from deepspeed.linear.optimized_linear import OptimizedLinear
from torch import nn

from ..patching import Function, replace, swapped
from . import where_ours

Linear = nn.Linear


class _Recipe:
    """The configs of one Init context."""

    def __init__(self, lora_config: Any, quant_config: Any) -> None:
        self.lora, self.quantization = copy.copy(lora_config), quant_config
        if self.lora is not None:
            self.lora.delay_lora_init = True
        self.is_active = True

    def build(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Any:
        if not self.is_active:
            return Linear(in_features, out_features, bias, device, dtype)
        configs = self.lora, self.quantization
        dtype = dtype or torch.bfloat16
        return OptimizedLinear(in_features, out_features, bias, *configs, device, dtype, Linear)


def _stand_in(recipe: _Recipe) -> type:
    """Returns a replacement for nn.Linear that builds our layers when it is called.

    To isinstance() and to subclasses, it behaves as nn.Linear.
    """

    class Kind(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return (recipe.build if cls is StandIn else super().__call__)(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), cls)

        def __subclasscheck__(cls, other: type) -> bool:
            return type.__subclasscheck__(Linear if cls is StandIn else cls, other)

    class StandIn(Linear, metaclass=Kind):
        pass

    return StandIn


def _converting(recipe: _Recipe, original: Function, convert: Function) -> Any:
    def make(cls: type, *args: Any, **kwargs: Any) -> Any:
        if nn.Linear is Linear:  # a nested call, for part of a model that is being built
            return original(cls, *args, **kwargs)
        with swapped(nn, "Linear", Linear):  # transformers expects the real one.
            return convert(recipe.lora, recipe.quantization, original, cls, *args, **kwargs)

    return classmethod(make)


@where_ours
def convert_after_loading(module: ModuleType) -> None:
    """Makes Init load a transformers model with plain layers, and then convert them.

    Stock Init breaks transformers 5, drops default biases, and can leave its patches in place.
    """

    def enter(context: Any) -> None:
        context.patches = patches = ExitStack()
        if context.lora_config is None and context.quant_config is None:
            return
        recipe = _Recipe(context.lora_config, context.quant_config)
        if importlib.util.find_spec("transformers"):
            from transformers import PreTrainedModel as Base

            from .opening import from_config, from_pretrained

            for name, convert in (
                ("from_pretrained", from_pretrained),
                ("_from_config", from_config),
            ):
                converting = _converting(recipe, vars(Base)[name].__func__, convert)
                patches.enter_context(swapped(Base, name, converting))
        patches.enter_context(swapped(nn, "Linear", _stand_in(recipe)))
        patches.callback(setattr, recipe, "is_active", False)  # A module may keep the stand-in.

    replace(module.Init, __enter__=enter, __exit__=lambda context, *_: context.patches.close())
