"""Fixes for telling the optimizer which backward() is the last before a step."""

from __future__ import annotations

from typing import Any

from ..hook import is_release
from ..patching import Function, overridden, wrap


def _finish(engine: Any) -> None:
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 2:
        with overridden(zero, overlap_comm=False):  # No hook is left to reduce them.
            engine.allreduce_gradients()
    elif is_release(">=0.20.2"):  # Before that, zero2.py and zero3.py complete the sums.
        zero.finalize_gradient_accumulation_boundary()


def reduce_before_step(module: Any) -> None:
    """Reduces the gradients in step() if the last backward() did not know that it was the last."""
    kind = module.DeepSpeedEngine

    @wrap(kind, "allreduce_gradients")
    def _reduce(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        engine._deepwheel_unreduced = not engine.is_gradient_accumulation_boundary()
        return original(engine, *args, **kwargs)

    @wrap(kind, "_take_model_step")
    def _step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        is_by_hand = engine._is_gradient_accumulation_boundary
        if vars(engine).pop("_deepwheel_unreduced", False) and is_by_hand:
            _finish(engine)
        return original(engine, *args, **kwargs)


def prepare_any_backward(module: Any) -> None:
    """Prepares the optimizer for a backward() whose loss did not come from the engine's forward().

    Stock does that in hooks on the engine's outputs, which such a loss never reaches.
    """

    @wrap(module.DeepSpeedEngine, "backward")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        zero = engine.optimizer
        if isinstance(zero, module.ZeROOptimizer):
            if isinstance(zero, module.BF16_Optimizer):
                zero.clear_lp_grads()
            if hasattr(zero, "set_gradient_accumulation_boundary"):
                zero.set_gradient_accumulation_boundary(engine.is_gradient_accumulation_boundary())
            else:
                zero.is_gradient_accumulation_boundary = engine.is_gradient_accumulation_boundary()
        return original(engine, *args, **kwargs)


def is_boundary(zero: Any) -> bool:
    """Whether ZeRO takes this backward() for the last before a step."""
    flag = zero.is_gradient_accumulation_boundary  # a method in later releases
    return bool(flag() if callable(flag) else flag)
