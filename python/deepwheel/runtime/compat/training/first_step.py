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


def _prepare_adagrad(adagrad: Any, *_: object) -> None:
    for group in adagrad.param_groups:
        for param in (each for each in group["params"] if each.grad is not None):
            if state := adagrad.state[param]:
                state["sum"] = state["sum"].to(param.device)
            else:
                state["step"] = torch.zeros(
                    (), device=param.device if group.get("fused") else "cpu"
                )
                state["sum"] = torch.full_like(param.detach(), group["initial_accumulator_value"])


def renew_adagrad_state(module: Any) -> None:
    """Creates the state of torch's Adagrad in its first step.

    Its constructor has done so for tensors that the engine has since moved, or replaced by masters.
    """

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if isinstance(adagrad := engine.basic_optimizer, torch.optim.Adagrad):
            if engine.optimizer is not adagrad:
                adagrad.state.clear()
            adagrad.register_step_pre_hook(_prepare_adagrad)


def keep_adagrad(module: Any) -> None:
    """Keeps the user's Adagrad. ZeRO builds a new one, which the scheduler does not know."""

    @wrap(wrapper_class(module), "initialize_optimizer_states")
    def _(original: Function, zero: Any) -> None:
        with overridden(zero, optimizer=zero.optimizer):
            original(zero)
