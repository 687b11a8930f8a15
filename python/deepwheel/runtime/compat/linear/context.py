"""The fix to deepspeed.linear.Init, which builds a model with LoRA or quantized linear layers."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from deepspeed.linear.optimized_linear import OptimizedLinear
from torch import nn

from ..patching import Function, replace, swapped
from . import where_ours
from .loading import is_target
from .weights import Layout

Linear = nn.Linear


class _Recipe:
    """The configs of one Init context, and the conversion of nn.Linear layers that they ask for."""

    def __init__(self, lora_config: Any, quant_config: Any) -> None:
        self.lora, self.quantization = copy.copy(lora_config), quant_config
        if self.lora is not None:
            self.lora.delay_lora_init = True
        self.is_active = True
        self._layouts: dict[nn.Module, Layout] = {}
        self._shrunk: set[nn.Module] = set()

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

    def _layout(self, linear: Any) -> Layout:
        shards = self.lora.base_weight_sharding if self.lora else 1
        shape = linear.out_features, linear.in_features
        return Layout(shape, linear.weight.dtype, self.quantization, shards)

    def _targets(self, model: Any) -> dict[str, Any]:
        linears = {name: each for name, each in model.named_modules() if type(each) is Linear}
        if self.lora is not None:
            return {name: each for name, each in linears.items() if is_target(name, self.lora)}
        # Quantizing a head that is tied to the embeddings would only add memory.
        shared = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
        return {name: each for name, each in linears.items() if each.weight not in shared}

    def expect(self, model: Any) -> None:
        """Marks the layers whose weights shrink() converts during loading.

        The output head is left until all is loaded, since it may be tied.
        """
        head = model.get_output_embeddings()
        targets = (each for each in self._targets(model).values() if each is not head)
        self._layouts.update({each: self._layout(each) for each in targets})

    def shrink(self, linear: nn.Module, name: str, value: Any) -> Any:
        """Quantizes or shards each weight as transformers 5 loads it.

        This keeps the float weights from all being in memory at once.
        """
        is_loaded = getattr(value, "_is_hf_initialized", False) and not value.is_meta
        if name != "weight" or not is_loaded or linear not in self._layouts:
            return None
        layout = self._layouts[linear] = self._layouts[linear]._replace(dtype=value.dtype)
        weight: Any = layout.parameter(layout.share_of(value.data))
        weight._is_hf_initialized = True
        self._shrunk.add(linear)
        return weight

    def convert(self, model: Any) -> None:
        """Replaces the model's target nn.Linear layers with LoRA or quantized ones."""
        targets = self._targets(model)
        if not targets:
            among = "" if self.lora is None else f" that target_mods {self.lora.target_mods} names"
            raise ValueError(
                f"{type(model).__name__} has no nn.Linear{among}. Look for the layers' names and "
                "types in print(model)."
            )
        for name in list(targets):
            linear = targets.pop(name)  # Frees its float weight before the next is quantized.
            weight, layout = linear.weight, self._layouts.pop(linear, None)
            if layout is None or linear not in self._shrunk:
                layout = self._layout(linear)
                weight = layout.parameter(layout.share_of(weight.data))
            with torch.device("meta"):
                layer = self.build(*layout.shape[::-1], linear.bias is not None, dtype=layout.dtype)
            layer.weight, layer.device = weight, weight.device
            if linear.bias is not None:
                layer.bias = linear.bias
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer.train(linear.training))

    @contextmanager
    def loading(self, base: Any) -> Iterator[None]:
        """Restores nn.Linear while transformers builds and loads a model, as it expects that."""
        post_init = base.post_init

        def expecting(model: Any) -> None:
            post_init(model)
            self.expect(model)

        with (
            swapped(nn, "Linear", Linear),
            swapped(base, "post_init", expecting),
            nn.modules.module.register_module_parameter_registration_hook(self.shrink),
        ):
            try:
                yield
            finally:
                self._layouts, self._shrunk = {}, set()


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


def _converting(recipe: _Recipe, base: Any, name: str, init_lora: Function) -> Any:
    original = vars(base)[name].__func__

    def make(cls: type, *args: Any, **kwargs: Any) -> Any:
        if nn.Linear is Linear:  # a nested call, for part of a model that is being built
            return original(cls, *args, **kwargs)
        with recipe.loading(base):
            result = original(cls, *args, **kwargs)
            model = result[0] if isinstance(result, tuple) else result
            recipe.convert(model)
        if recipe.lora is not None:
            init_lora(model)
        return result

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

            for name in ("from_pretrained", "_from_config"):
                converting = _converting(recipe, Base, name, module.init_lora)
                patches.enter_context(swapped(Base, name, converting))
        patches.enter_context(swapped(nn, "Linear", _stand_in(recipe)))
        patches.callback(setattr, recipe, "is_active", False)  # A module may keep the stand-in.

    replace(module.Init, __enter__=enter, __exit__=lambda context, *_: context.patches.close())
