"""Lets a graph be used again after `engine.backward(loss, retain_graph=True)`."""

from __future__ import annotations

import functools
from typing import Any

from ..hook import is_release
from ..patching import Function, overridden, wrap

# ZeRO-3 counts a module's calls in the forward pass, and counts them down in the backward pass.
_COUNTS = ("applied_pre_backward_ref_cnt", "ds_grads_remaining")


def _retains(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Reads the argument of backward(), whose decorator hides its signature."""
    if len(args) < 2:
        return bool(kwargs.get("retain_graph"))
    index = 3 if is_release("<0.16") else 2 if is_release("<0.16.5") else 1
    return bool(args[index] if index < len(args) else kwargs.get("retain_graph"))


def gather_again(module: Any) -> None:
    """Puts ZeRO-3's counts back, so that the next backward() gathers the parameters too."""

    @wrap(module.DeepSpeedEngine, "backward")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        is_zero3 = engine.zero_optimization_partition_weights()
        if not (is_zero3 and _retains(args, kwargs)):
            return original(engine, *args, **kwargs)
        layers = [vars(each) for each in engine.module.modules()]
        counts = [{name: each[name] for name in _COUNTS if name in each} for each in layers]
        result = original(engine, *args, **kwargs)
        for layer, earlier in zip(layers, counts):
            layer.update(earlier)
        return result


def pass_it_on(module: Any) -> None:
    """Gives `retain_graph` to the bfloat16 optimizer."""

    @wrap(module.DeepSpeedEngine, "backward")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper = engine.optimizer
        is_bfloat16 = isinstance(wrapper, module.BF16_Optimizer)
        if not (is_bfloat16 and _retains(args, kwargs)):
            return original(engine, *args, **kwargs)
        with overridden(wrapper, backward=functools.partial(wrapper.backward, retain_graph=True)):
            return original(engine, *args, **kwargs)
