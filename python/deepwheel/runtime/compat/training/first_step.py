"""Creates an optimizer's state without the step on zeros that DeepSpeed takes for that.

That step counts, so Adam's bias correction is wrong from then on, and it decays the weights.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from ..patching import Function, overridden, wrap
from .masters import wrapper_class


def take_no_step(module: Any) -> None:
    """Leaves the state to be created by the first real step, as torch does."""

    @wrap(wrapper_class(module), "initialize_optimizer_states")
    def _(original: Function, wrapper: Any) -> None:
        with ExitStack() as overrides:
            for each in filter(
                None, (wrapper.optimizer, getattr(wrapper, "backup_optimizer", None))
            ):
                overrides.enter_context(overridden(each, step=lambda: None))
            original(wrapper)


def take_no_zero_step(module: Any) -> None:
    """Does the same for ZeRO, which expects the state when it links each parameter to its part."""
    take_no_step(module)
    kind = wrapper_class(module)
    if not hasattr(kind, "_link_all_hp_params"):
        return

    @wrap(kind, "step")
    def _(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        had_state = any(wrapper.optimizer.state.values())
        result = original(wrapper, *args, **kwargs)
        if not had_state and any(wrapper.optimizer.state.values()):
            wrapper._link_all_hp_params()
        return result


def _create_adagrad_state(adagrad: Any, *_: object) -> None:
    """Creates the state that torch's Adagrad creates only in its constructor."""
    for group in adagrad.param_groups:
        for master in group["params"]:
            if master.grad is not None and not adagrad.state[master]:
                first = group["initial_accumulator_value"]
                adagrad.state[master] = {
                    "step": torch.zeros((), device=master.device if group.get("fused") else "cpu"),
                    "sum": torch.full_like(master.detach(), first),
                }


def keep_adagrad(module: Any) -> None:
    """Keeps the user's torch.optim.Adagrad, and gives it state for the masters.

    ZeRO builds a new one, which has lost the groups' settings and the scheduler.
    """
    kind = wrapper_class(module)

    @wrap(kind, "__init__")
    def _start(original: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if isinstance(wrapper.optimizer, torch.optim.Adagrad):
            wrapper.optimizer.state.clear()  # It is that of the model's own parameters.
            wrapper.optimizer.register_step_pre_hook(_create_adagrad_state)

    if hasattr(kind, "initialize_optimizer_states"):

        @wrap(kind, "initialize_optimizer_states")
        def _states(original: Function, wrapper: Any) -> None:
            with overridden(wrapper, optimizer=wrapper.optimizer):
                original(wrapper)
