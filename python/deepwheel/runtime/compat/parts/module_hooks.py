"""Lets ZeRO-3 run models that plain torch runs, whatever their modules take, return or skip."""

from __future__ import annotations

import ast
import dataclasses
from collections import OrderedDict
from typing import Any

import torch

from ..patching import Function, swapped, wrap

_MUTATORS = "append extend insert pop remove clear reverse __setitem__ __delitem__ __iadd__"


class _Argument(list[Any]):
    """A copy of a list argument, which repeats on the caller's list whatever is done to it."""

    source: list[Any]


def _repeated(name: str) -> Function:
    def method(self: _Argument, *args: Any) -> Any:
        if name in ("extend", "__iadd__", "__setitem__") and hasattr(args[-1], "__next__"):
            args = (*args[:-1], list(args[-1]))  # An iterator can be read only once.
        if hasattr(self, "source"):  # Copying and unpickling fill the list first.
            getattr(self.source, name)(*args)
        return getattr(list, name)(self, *args)

    return method


for _name in _MUTATORS.split():
    setattr(_Argument, _name, _repeated(_name))


def _visit(visit: Function, value: Any, is_input: bool) -> Any:
    """Applies `visit`, DeepSpeed's search for tensors, to the containers that it mishandles."""
    if type(value) in (list, _Argument):
        items = visit(list(value))
        if all(new is old for new, old in zip(items, value)):
            return value
        if is_input:
            items = _Argument(items)
            items.source = value
        return items
    if not is_input and dataclasses.is_dataclass(value) and not isinstance(value, (type, dict)):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name, None)
            if isinstance(item, (tuple, list, dict)) or getattr(item, "grad_fn", None):
                object.__setattr__(value, field.name, visit(item))
        return value
    return visit(value)


def follow_containers(module: Any) -> None:
    """Finds the tensors in a dataclass that a module returns, and shares its list arguments."""
    if hasattr(module, "_apply_to_tensors_only"):

        @wrap(module, "_apply_to_tensors_only")
        def search(original: Function, owner: Any, function: Any, then: Any, value: Any) -> Any:
            is_input = function is module.PostBackwardFunction
            return _visit(lambda each: original(owner, function, then, each), value, is_input)

    elif module.__name__.endswith(".utils") and hasattr(module, "apply_to_tensors_only"):
        vars(module).setdefault("warned", False)  # Some releases read it and never define it.

        @wrap(module, "apply_to_tensors_only")
        def apply(original: Function, function: Any, value: Any, **kwargs: Any) -> Any:
            owner = getattr(function, "__self__", None)
            is_input = getattr(owner, "__name__", "").startswith("PostBackward")
            return _visit(lambda each: original(function, each, **kwargs), value, is_input)


def drop_unused_prefetches(module: Any) -> None:
    """Releases the parameters that were fetched for a module which then did not run."""
    coordinator = module.PartitionedParameterCoordinator
    private = f"_{coordinator.__name__}__"

    def settle(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        in_flight = getattr(self, f"{private}inflight_param_registry")
        unused = list(in_flight)
        for parameter in unused:
            in_flight.pop(parameter).wait()
        for parameter in unused:
            if not parameter.ds_active_sub_modules:
                parameter.partition()
        return original(self, *args, **kwargs)

    wrap(coordinator, "reset_step")(settle)
    wrap(coordinator, "release_and_reset_all")(settle)


def allow_eval_mode(module: Any) -> None:
    """Lets gradients pass through modules that are in eval mode."""
    offload = module.DeepSpeedZeRoOffload

    @wrap(offload, "get_param_coordinator")
    def coordinator(original: Function, self: Any, training: bool) -> Any:
        # With one for each mode, a parameter fetched by one would be a stranger to the other.
        return original(self, training=True)

    def in_any_mode(original: Function, self: Any, layer: torch.nn.Module) -> Any:
        with swapped(layer, "training", True):
            return original(self, layer)

    wrap(offload, "pre_sub_module_backward_function")(in_any_mode)
    wrap(offload, "post_sub_module_backward_function")(in_any_mode)


def allow_late_modules(module: Any) -> None:
    """Lets a module be added after `initialize()`."""

    @wrap(module.DeepSpeedEngine, "forward")
    def forward(original: Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.zero_optimization_partition_weights():
            for layer in self.module.modules():
                if type(layer._parameters) is dict:  # DeepSpeed sets an attribute on it.
                    layer._parameters = OrderedDict(layer._parameters)
        return original(self, *args, **kwargs)


def complete_linear(module: Any) -> None:
    """Lets ZeRO-3's `linear` take a vector, and train a bias beside a frozen weight."""

    @wrap(module, "zero3_linear_wrap")
    def linear(original: Function, input: Any, weight: Any, bias: Any = None) -> Any:
        rows = input.unsqueeze(0) if input.dim() == 1 else input
        if bias is not None and bias.requires_grad and not weight.requires_grad:
            product = original(rows, weight)
            result = product + bias.to(product.dtype)
        else:
            result = original(rows, weight, bias)
        return result.squeeze(0) if input.dim() == 1 else result


def rename_ids(module: Any) -> None:
    """Compiles the module so that the number which it gives each layer has a name of its own."""
    loader = module.__loader__.get_code.__self__  # the one that the hook's loader wraps
    tree = ast.parse(loader.get_source(module.__name__))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr == "id":
            node.attr = "ds_module_id"
    loader.get_code = lambda name: compile(tree, module.__file__, "exec", dont_inherit=True)
