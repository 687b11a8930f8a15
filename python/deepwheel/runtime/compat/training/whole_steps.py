"""Keeps Ctrl-C and other signals' handlers out of an engine's step."""

from __future__ import annotations

from typing import Any

from ...native import interrupts
from ...native.files.transfers import TransferError
from ..patching import Function, wrap

# While an engine updates its model, this attribute holds the count of forced exits until then.
_MARK = "_deepwheel_updating"

_FAILED_IO = "_deepwheel_failed_io"  # the error of the disk that cut an update short

_STEPS = {
    "DeepSpeedHybridEngine": "step",
    # A whole batch, so that ranks which get one Ctrl-C at different instructions stop together.
    "PipelineEngine": "train_batch",
    "DeepSpeedEngine": "step",
}


def _undisturbed(original: Function, *args: Any, **kwargs: Any) -> Any:
    with interrupts.deferred():
        return original(*args, **kwargs)


def _refuse_after_failed_io(engine: Any) -> None:
    if error := vars(engine).get(_FAILED_IO):
        raise RuntimeError(
            "An earlier step failed halfway, so the weights and the optimizer do not agree. "
            f"{error} Mend that, and load the last checkpoint."
        )


def _guard_saves(kind: Any) -> None:
    """Refuses to save an engine whose update a repeated Ctrl-C, or the disk, has cut short."""

    @wrap(kind, "_take_model_step")
    def update(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_after_failed_io(self)
        before = vars(self)[_MARK] = interrupts.forced_exits
        try:
            result = original(self, *args, **kwargs)
        except BaseException as error:
            if isinstance(error, TransferError):
                vars(self)[_FAILED_IO] = str(error)
            if interrupts.forced_exits == before:
                vars(self).pop(_MARK, None)
            raise
        vars(self).pop(_MARK, None)
        return result

    @wrap(kind, "save_checkpoint")
    def save(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_after_failed_io(self)
        if vars(self).get(_MARK, interrupts.forced_exits) != interrupts.forced_exits:
            raise RuntimeError(
                "A repeated Ctrl-C cut the last step short, so the weights and the optimizer may "
                "not agree, and they were not saved. Resume from the last checkpoint."
            )
        return original(self, *args, **kwargs)

    @wrap(kind, "load_checkpoint")
    def load(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        path, client_state = original(self, *args, **kwargs)
        if path is not None:
            vars(self).pop(_MARK, None)
            vars(self).pop(_FAILED_IO, None)
        return path, client_state


def finish_steps(module: Any) -> None:
    """Runs signals' handlers after an engine's step, when its weights and counts all agree."""
    name = next(name for name in _STEPS if hasattr(module, name))
    wrap(getattr(module, name), _STEPS[name])(_undisturbed)
    if name == "DeepSpeedEngine":
        _guard_saves(module.DeepSpeedEngine)
