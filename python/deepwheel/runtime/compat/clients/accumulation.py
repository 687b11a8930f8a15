"""Makes DeepSpeed's engine accumulate gradients when accelerate and Trainer do."""

from __future__ import annotations

import inspect
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from ..patching import Function, wrap
from .imports import when_imported


def _sets_the_boundary(accelerate: Any) -> bool:
    """Whether accelerate tells the engine where a window ends, as it does from 1.8."""
    return (
        "sync_gradients" in inspect.signature(accelerate.DeepSpeedEngineWrapper.backward).parameters
    )


def _patch_backward(accelerate: Any) -> None:
    if not hasattr(accelerate, "DeepSpeedEngineWrapper") or _sets_the_boundary(accelerate):
        return

    @wrap(accelerate.DeepSpeedEngineWrapper, "backward")
    def _(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        state, engine = accelerate.GradientState(), wrapper.engine
        # A loop without accumulate() never holds a step back, and leaves the counting to DeepSpeed.
        # So does one whose windows are not the config's. Some Trainers count with num_steps at 1.
        if not state.sync_gradients and state.num_steps in (
            1,
            engine.gradient_accumulation_steps(),
        ):
            wrapper.counts_windows = True
        if getattr(wrapper, "counts_windows", False):
            engine.set_gradient_accumulation_boundary(state.sync_gradients)
        return original(wrapper, *args, **kwargs)


def end_short_windows(module: ModuleType) -> None:
    """Makes the engine step at the end of an epoch whose last window is short.

    Before accelerate 1.8, the engine counts batches by itself, and carries those gradients into the
    next epoch while the scheduler and the step count move on.
    """
    when_imported("accelerate.accelerator", _patch_backward)


def allow_no_sync(module: Any) -> None:
    """Keeps accelerate out of the engine's no_sync() where the engine would refuse.

    It refuses under stages 2 and 3, and refuses the step() that accelerate before 1.8 calls after
    every batch. Outside no_sync(), it reduces gradients whenever its stage needs to.
    """

    def patch(accelerate: Any) -> None:
        if not hasattr(accelerate, "DeepSpeedEngineWrapper"):
            return

        @wrap(accelerate.Accelerator, "no_sync")
        def _(original: Function, accelerator: Any, model: Any) -> Any:
            is_refused = isinstance(model, module.DeepSpeedEngine) and (
                model.zero_optimization_partition_gradients() or not _sets_the_boundary(accelerate)
            )
            return nullcontext() if is_refused else original(accelerator, model)

    when_imported("accelerate.accelerator", patch)
