"""Keeps the user's optimizer and schedule when accelerate offloads the optimizer."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from typing import Any

import torch

from ..config.values import Kind, Setting, convert
from ..patching import Function, wrap
from .imports import when_imported

_FORCE = "zero_force_ds_cpu_optimizer"
# In a config that accelerate has prepared: whether the user set _FORCE, which we have turned off.
_WAS_FORCED = "deepwheel_was_forced"
_BITSANDBYTES = re.compile(r"(?:Paged)?(Adam|Lion|Adagrad)W?(?:8bit|32bit)?")


def _twin_class(optimizer: Any) -> Function | None:
    """Returns DeepSpeed's CPU optimizer that follows the same rule, if it has one.

    A subclass may step in its own way, so only the classes of these packages themselves count.
    """
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.adam import DeepSpeedCPUAdam
    from deepspeed.ops.lion import DeepSpeedCPULion

    kind = type(optimizer)
    package = kind.__module__.partition(".")[0]
    lacking = ["amsgrad"]
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        is_decoupled = kind is torch.optim.AdamW
        lacking += [] if is_decoupled else ["decoupled_weight_decay"]
    elif package == "torchao" and hasattr(optimizer, "is_adamw"):
        is_decoupled = optimizer.is_adamw
    elif package in ("apex", "transformer_engine") and kind.__name__ == "FusedAdam":
        is_decoupled = bool(optimizer.adam_w_mode)
    elif package == "bitsandbytes" and (match := _BITSANDBYTES.fullmatch(kind.__name__)):
        if match[1] != "Adam":
            return DeepSpeedCPULion if match[1] == "Lion" else DeepSpeedCPUAdagrad  # type: ignore[no-any-return]
        is_decoupled = True  # Its Adam decays as its AdamW does.
    else:
        return None
    if any(group.get(name) for group in optimizer.param_groups for name in lacking):
        return None
    return functools.partial(DeepSpeedCPUAdam, adamw_mode=is_decoupled)


def _twin_of(optimizer: Any) -> Any:
    """Returns a CPU optimizer over the same groups, or else the optimizer itself."""
    if not (make := _twin_class(optimizer)):
        return optimizer
    twin = make(optimizer.param_groups)

    def share_groups(loaded: Any) -> None:
        optimizer.param_groups = loaded.param_groups

    # The scheduler sets the rate in the first optimizer's groups, and loading makes new ones.
    twin.register_load_state_dict_post_hook(share_groups)
    return twin


def _leave_the_choice_to_us(accelerate: Any) -> None:
    # Not Accelerator's own method, which may be what is importing DeepSpeed.
    @wrap(accelerate.DeepSpeedPlugin, "deepspeed_config_process")
    def _(original: Function, plugin: Any, *args: Any, **kwargs: Any) -> None:
        original(plugin, *args, **kwargs)
        if kwargs.get("config") is not None:  # It calls itself for each section.
            return
        config = plugin.deepspeed_config
        with suppress(ValueError):  # The engine refuses a bad value by name.
            forced = convert(config.get(_FORCE), Setting(Kind.TRUTH))
            config[_FORCE] = False
            if forced is not False:
                config[_WAS_FORCED] = bool(forced)


def keep_optimizer(module: Any) -> None:
    """Replaces an optimizer that accelerate offloads only by one that does the same.

    accelerate turns nearly any into DeepSpeedCPUAdam: SGD, Adafactor and 8-bit Lion too. Old
    versions always decay as AdamW does, and new ones use L2 decay for all but a few classes.
    """
    when_imported("accelerate.utils.dataclasses", _leave_the_choice_to_us)

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def _(original: Function, engine: Any, given: Any, *args: Any, **kwargs: Any) -> None:
        was_forced = engine._config._param_dict.get(_WAS_FORCED)
        if was_forced is not None and engine.zero_use_cpu_optimizer():
            engine._config.zero_force_ds_cpu_optimizer = was_forced
            given = engine.client_optimizer = _twin_of(given)
        original(engine, given, *args, **kwargs)
