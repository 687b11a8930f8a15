"""Keeps Ctrl-C out of a step of transformers' Trainer, which goes on after the engine's step."""

from __future__ import annotations

from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ...native.interrupts import deferred
from ..patching import Function, overridden, wrap
from .imports import when_imported


def _patch(transformers: Any) -> None:
    @wrap(transformers.Trainer, "train")
    def train(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(trainer, "is_deepspeed_enabled", False):
            return original(trainer, *args, **kwargs)
        callbacks, block, training_step = (
            trainer.callback_handler,
            ExitStack(),
            trainer.training_step,
        )

        def begin(*args: Any, **kwargs: Any) -> Any:
            block.close()  # A subclass's loop may send no events.
            block.enter_context(deferred())
            return training_step(*args, **kwargs)

        def ending(event: Function) -> Function:
            def end(*args: Any, **kwargs: Any) -> Any:
                block.close()
                return event(*args, **kwargs)

            return end

        ends = {
            name: ending(getattr(callbacks, name)) for name in ("on_step_end", "on_substep_end")
        }
        with overridden(trainer, training_step=begin), overridden(callbacks, **ends), block:
            return original(trainer, *args, **kwargs)


def finish_trainer_steps(module: ModuleType) -> None:
    """Runs signals' handlers once Trainer has stepped its scheduler and counted the step."""
    when_imported("transformers.trainer", _patch)
