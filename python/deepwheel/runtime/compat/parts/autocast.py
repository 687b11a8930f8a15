"""Scales the loss under `torch_autocast`, as torch's `GradScaler` does in a plain loop."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ..hook import is_release
from ..patching import Function, overridden, replace, wrap

# In the optimizer's first group, so that checkpoints hold it.
_SAVED_SCALER = "deepwheel_grad_scaler"


def _casts_to_half(engine: Any) -> bool:
    return bool(engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16)


def _use_own_scaler(zero: Any) -> None:
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    zero.loss_scaler = DynamicLossScaler(  # with GradScaler's defaults
        init_scale=2.0**16,
        scale_window=2000,
        min_scale=torch.finfo(torch.float32).tiny,
        delayed_shift=1,
        consecutive_hysteresis=False,
    )
    zero.dynamic_loss_scale = zero.check_grad_overflow = True


def scale_under_zero(module: Any) -> None:
    """Uses ZeRO's own loss scaler in place of a `GradScaler`.

    That one sees a single rank's part of a single group, and only after ZeRO has clipped it.
    """
    if module.__name__.endswith(".stage3"):

        @wrap(module.DeepSpeedZeroOptimizer_Stage3, "_overflow_check_and_loss_scale_update")
        def check(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
            # ZeRO-3 looks for an overflow only if the weights are in float16.
            with overridden(zero, dtype=torch.float16 if zero.dynamic_loss_scale else zero.dtype):
                return original(zero, *args, **kwargs)

        return

    @wrap(module.DeepSpeedEngine, "_configure_zero_optimizer")
    def configure(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        zero = original(engine, *args, **kwargs)
        if hasattr(zero, "torch_autocast_gradscaler"):
            zero.torch_autocast_gradscaler = None  # Another engine's settings may have made one.
            if _casts_to_half(engine) and not engine.fp16_enabled():
                _use_own_scaler(zero)
        return zero

    @wrap(module.DeepSpeedEngine, "_load_zero_checkpoint")
    def load(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        zero = engine.optimizer
        scaler = getattr(zero, "loss_scaler", None)
        result = original(engine, *args, **kwargs)
        # A checkpoint from a run with other settings, or from stock, has the wrong kind.
        if scaler and not engine.fp16_enabled() and zero.loss_scaler.dynamic != scaler.dynamic:
            zero.loss_scaler, zero.dynamic_loss_scale = scaler, scaler.dynamic
        return result


def _scaler_of(engine: Any) -> Any:
    """Returns the `GradScaler` of an engine that has float32 weights and no ZeRO, or None."""
    if not _casts_to_half(engine) or engine.optimizer is not engine.basic_optimizer:
        return None
    if getattr(engine, "torch_autocast_z0_gradscaler", None) is None:
        engine.torch_autocast_z0_gradscaler = torch.GradScaler(engine.device.type)
    return engine.torch_autocast_z0_gradscaler


def scale_without_zero(module: Any) -> None:
    """Scales the loss, tells the engine of a skipped step, and keeps the scale in checkpoints."""
    kind = module.DeepSpeedEngine

    if is_release("<0.18"):

        @wrap(kind, "_do_optimizer_backward")
        def backward(original: Function, engine: Any, loss: Any, *args: Any) -> Any:
            scaler = _scaler_of(engine)
            return original(engine, scaler.scale(loss) if scaler else loss, *args)

    @wrap(kind, "_take_model_step")
    def step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not (scaler := _scaler_of(engine)):
            return original(engine, *args, **kwargs)
        optimizer, scale = engine.optimizer, scaler.get_scale()
        scaler.unscale_(optimizer)
        scaler.update()
        optimizer.param_groups[0][_SAVED_SCALER] = scaler.state_dict()
        with ExitStack() as changes:
            changes.enter_context(overridden(engine, torch_autocast_z0_gradscaler=None))
            if scaler.get_scale() < scale:
                changes.enter_context(overridden(optimizer, overflow=True, step=lambda: None))
            return original(engine, *args, **kwargs)

    @wrap(kind, "load_checkpoint")
    def load(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(engine, *args, **kwargs)
        scaler = engine.optimizer is not None and _scaler_of(engine)
        if scaler and (saved := engine.optimizer.param_groups[0].get(_SAVED_SCALER)):
            scaler.load_state_dict(saved)
        return result


def gather_uncast(module: Any) -> None:
    """Gathers ZeRO-3's weights in their own dtype, on releases that cannot gather a cast one."""
    replace(module, get_allgather_dtype=lambda param, partition: partition.dtype)
