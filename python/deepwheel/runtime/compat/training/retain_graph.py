"""Lets a graph be used again after `engine.backward(loss, retain_graph=True)`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from ..patching import Function, overridden, wrap

# ZeRO-3 counts a module's calls in the forward pass, and counts them down in the backward pass.
_COUNTS = ("applied_pre_backward_ref_cnt", "ds_grads_remaining")


def _retains(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    return bool(signature.bind(*args, **kwargs).arguments.get("retain_graph"))


def gather_again(module: Any) -> None:
    """Puts ZeRO-3's counts back, so that the next backward() gathers the parameters too."""
    signature = inspect.signature(module.DeepSpeedEngine.backward)

    @wrap(module.DeepSpeedEngine, "backward")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        is_zero3 = engine.zero_optimization_partition_weights()
        if not (is_zero3 and _retains(signature, engine, *args, **kwargs)):
            return original(engine, *args, **kwargs)
        layers = [vars(each) for each in engine.module.modules()]
        counts = [{name: each[name] for name in _COUNTS if name in each} for each in layers]
        result = original(engine, *args, **kwargs)
        for layer, earlier in zip(layers, counts):
            layer.update(earlier)
        return result


def pass_it_on(module: Any) -> None:
    """Gives `retain_graph` to the bfloat16 optimizer."""
    signature = inspect.signature(module.DeepSpeedEngine.backward)

    @wrap(module.DeepSpeedEngine, "backward")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper = engine.optimizer
        is_bfloat16 = isinstance(wrapper, module.BF16_Optimizer)
        if not (is_bfloat16 and _retains(signature, engine, *args, **kwargs)):
            return original(engine, *args, **kwargs)
        with overridden(wrapper, backward=functools.partial(wrapper.backward, retain_graph=True)):
            return original(engine, *args, **kwargs)
