"""Fixes for the factors between the loss and the gradient: the loss scale and accumulation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..patching import Function, overridden, wrap
from .masters import wrapper_class


def grow_afterwards(module: Any) -> None:
    """Raises the loss scale after the step. Stock raises it first, and so unscales by too much."""

    @wrap(wrapper_class(module), "step")
    def _(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        update, later = wrapper._update_scale, []

        def postponed(has_overflow: bool = False) -> None:
            if has_overflow:
                update(has_overflow)
            else:
                later.append(has_overflow)

        with overridden(wrapper, _update_scale=postponed):
            result = original(wrapper, *args, **kwargs)
        for each in later:
            update(each)
        return result


def scale_without_zero(module: Any) -> None:
    """Scales the loss of float16 training without ZeRO, whose step divides by that scale."""
    wrappers = (module.FP16_Optimizer, module.FP16_UnfusedOptimizer)

    def scale_of(engine: Any) -> float:
        is_ours = engine.fp16_enabled() and isinstance(engine.optimizer, wrappers)
        return float(engine.optimizer.loss_scale) if is_ours else 1.0

    @wrap(module.DeepSpeedEngine, "backward")
    def _(original: Function, engine: Any, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (scale := scale_of(engine)) == 1 or not isinstance(loss, Tensor):
            return original(engine, loss, *args, **kwargs)
        logged = engine.losses
        result = original(engine, loss.float() * scale, *args, **kwargs) / scale
        if engine.losses is not logged:  # the sum that the monitors write
            engine.losses = result.detach().mean() + (0 if logged is None else logged)
        return result


def divide_the_loss(module: Any) -> None:
    """Divides the loss by the number of accumulated batches.

    Stock divides the gradients of the engine's outputs, and so misses any other term of the loss.
    """

    @wrap(module.DeepSpeedEngine, "backward")
    def _backward(
        original: Function,
        engine: Any,
        loss: Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
    ) -> Any:
        count = engine.gradient_accumulation_steps()
        if scale_wrt_gas and count > 1 and isinstance(loss, Tensor):
            loss = loss.float() / count
        return original(engine, loss, retain_graph=retain_graph, scale_wrt_gas=False)

    @wrap(module.DeepSpeedEngine, "_backward_prologue_per_tensor")
    def _output(original: Function, engine: Any, grad: Tensor | None) -> Any:
        if engine._running_engine_backward or grad is None:
            return grad
        with overridden(engine, _scale_wrt_gas=True):  # The user has called loss.backward().
            return original(engine, grad)


def never_scale_bfloat16(module: Any) -> None:
    """Takes the loss scale off bfloat16 training, and clears the gradients after each step."""
    kind = wrapper_class(module)

    def is_bfloat16(wrapper: Any) -> bool:
        return any(each.dtype == torch.bfloat16 for group in wrapper.fp16_groups for each in group)

    def then_unscale(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if is_bfloat16(wrapper):
            wrapper.dynamic_loss_scale, wrapper.cur_scale = False, 1.0

    wrap(kind, "__init__")(then_unscale)
    wrap(kind, "load_state_dict")(then_unscale)

    @wrap(kind, "step")
    def _(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(wrapper, *args, **kwargs)
        wrapper.zero_grad()
        return result


def step_unless_overflow(module: Any) -> None:
    """Makes float16 training without ZeRO step. Stock returns as after an overflow every time."""

    @wrap(module.FP16_Optimizer, "step")
    def _(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        params = [each for group in wrapper.fp16_groups for each in group if each.grad is not None]
        checker = wrapper.overflow_checker
        if not wrapper.use_grad_scaling or checker.has_overflow(params):
            return original(wrapper, *args, **kwargs)
        with (
            overridden(wrapper, use_grad_scaling=False),
            overridden(checker, has_overflow=lambda _: False),
        ):
            result = original(wrapper, *args, **kwargs)
        wrapper._update_scale(False)
        return result


def lend_timers(module: Any) -> None:
    """Gives the float16 optimizer the timers that the engine leaves out for a fixed loss scale."""

    @wrap(module.FP16_Optimizer, "__init__")
    def _(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        from deepspeed.utils.timer import NoopTimer

        original(wrapper, *args, **kwargs)
        wrapper.timers = wrapper.timers or NoopTimer()


def share_overflow(module: Any) -> None:
    """Tells every rank of ZeRO-1 about an overflow that only one has seen."""

    @wrap(module.DeepSpeedZeroOptimizer, "has_overflow")
    def _(original: Function, zero: Any, partition_gradients: bool = True) -> Any:
        return original(zero, True)
