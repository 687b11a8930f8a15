"""Shows a layer's weight as floats to the model code that reads it without calling the layer.

T5 casts its activations to `wo.weight.dtype`, which would be uint8. Mamba and WavLM multiply by
`weight` themselves, which would leave the adapter out.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ...quantized.matmul import floats_of
from . import experts
from .kinds import layers_of
from .merging import device_of, own_factors
from .weights import Layout, whole_weight

_PROPERTIES = ("dtype", "device", "shape", "ndim", "is_cuda", "is_meta")
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


class _FloatView(Tensor):
    """A tensor with the shape and type of a layer's float weight, computed only if it is used."""

    layer: Any

    @functools.cached_property
    def floats(self) -> Tensor:
        layer = self.layer
        weight = floats_of(whole_weight(layer, self.device), self.dtype).view(self.shape)
        if factors := own_factors(layer):
            weight = (weight + factors[0] @ factors[1]).to(self.dtype)
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = tree_map_only(cls, lambda view: view.floats, (args, kwargs or {}))
        return func(*args, **kwargs)


def _view_of(layer: Any) -> Tensor:
    # Code that gets past __torch_function__ sees NaN, and not plausible numbers.
    nothing = torch.full((), torch.nan, dtype=layer.dtype, device=device_of(layer))
    view = nothing.expand(Layout.of(layer).shape).as_subclass(_FloatView)
    view.layer = layer
    return view


class _Forward:
    """A module's forward, during which some of its layers show float views."""

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        self._module, self._names, self._calls = module, names, 0
        self.earlier = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        return self.earlier or type(self._module).forward.__get__(self._module)

    def _places(self) -> Iterator[tuple[dict[str, Any], str, Any]]:
        """Yields each layer, after the attribute that hides its parameter or itself."""
        for name in self._names:
            owner = layer = self._module
            for part in name.split("."):
                owner, layer = layer, layer._modules[part]  # type: ignore[assignment]
            # PEFT may have wrapped it since. Its wrapper asks the layer for the weight.
            for inner, each in layers_of(layer).items():
                is_stack = not inner and isinstance(each, experts.STACKS)
                yield (vars(owner), part, each) if is_stack else (vars(each), "weight", each)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        places = [*self._places()]
        self._calls += 1  # Another thread may be in here too.
        try:
            for attributes, name, layer in places:
                attributes[name] = _view_of(layer)
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._calls -= 1
            for attributes, name, _ in () if self._calls else places:
                attributes.pop(name, None)


def _names_beside_weight(module: nn.Module) -> set[str]:
    """Returns the attribute names in those of the module's methods that mention a `weight`."""
    kinds = (each for each in type(module).__mro__ if not each.__module__.startswith("torch."))
    methods = [each for kind in kinds for name, each in vars(kind).items() if "init" not in name]
    found: set[str] = set()
    for method in filter(inspect.isroutine, (*methods, vars(module).get("forward"))):
        code = getattr(inspect.unwrap(method), "__code__", None)
        if code and "weight" in code.co_names:
            found.update(code.co_names)
    return found


def connect(model: nn.Module) -> None:
    """Finds the modules that read a layer's weight, and gives them views."""
    readers: dict[nn.Module, list[str]] = {}
    names_in = functools.cache(_names_beside_weight)
    for name, layer in layers_of(model).items():
        path = name.split(".")
        for depth in range(len(path)):
            module = model.get_submodule(".".join(path[:depth]))
            if isinstance(layer, experts.STACKS):
                is_read = depth == len(path) - 1 and not experts.can_sort_tokens(module)
            else:
                is_read = names_in(module) >= {each for each in path[depth:] if not each.isdigit()}
            if is_read and not isinstance(module, (nn.ModuleList, nn.Sequential)):
                readers.setdefault(module, []).append(".".join(path[depth:]))
    for module, names in readers.items():
        module.forward = _Forward(module, names)


def disconnect(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), _Forward):
            del module.forward
            if forward.earlier:
                module.forward = forward.earlier
