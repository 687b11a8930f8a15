"""Judges the parts of a config that only some programs use, at the moment when they are used."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from ..patching import Function, wrap
from . import ConfigError, schema
from .reading import Config, read_training
from .values import Setting


def _params(config: Config, name: str) -> Config:
    """Returns the params of the optimizer or scheduler. Refuses one that was put beside them."""
    section = config[name]
    known = schema.params_of(name, section["type"]).keys
    if misplaced := sorted(section.keys() & known.keys()):
        raise ConfigError(f"{name}.{misplaced[0]} is not read there. Move it into {name}.params.")
    params: Config = section.get("params", {})
    for key, value in params.items():
        about = known.get(key)
        if key == "warmup_type" and isinstance(about, Setting) and value not in about.choices:
            choices = " or ".join(map(repr, about.choices))
            raise ConfigError(f"{name}.params.{key} is {value!r}, but must be {choices}.")
    return params


def _check_optimizer(engine: Any) -> None:
    config = read_training(engine._config._param_dict, using=["optimizer.params"])
    params = _params(config, "optimizer") if "type" in config.get("optimizer", ()) else {}
    for name in ("state_bits", "stochastic_rounding"):
        if name in params and engine.optimizer_name() == "muon":
            raise ConfigError(f"optimizer.params.{name} does not work with Muon. Remove it.")
    if not params.get("maximize"):
        return
    zero = engine._config.zero_config
    descending = {
        "Muon": engine.optimizer_name() == "muon",
        "zenflow": getattr(zero, "zenflow", None) is not None,
        "super_offload": getattr(zero.offload_optimizer, "super_offload", False),
        "a partial offload": getattr(zero.offload_optimizer, "ratio", 1) < 1,
    }
    for name in filter(descending.get, descending):
        raise ConfigError(f"optimizer.params.maximize does not work with {name}. Negate the loss.")


def _check_scheduler(engine: Any) -> None:
    config = engine._config._param_dict
    if engine.scheduler_name() is not None:
        _params(read_training(config, using=["scheduler.params"]), "scheduler")
    elif not engine.client_lr_scheduler and config.get("scheduler", {}).get("params"):
        raise ConfigError('scheduler has params but no "type". Add one, such as "WarmupLR".')


def check_when_used(module: ModuleType) -> None:
    """Refuses an unfilled "auto", a near miss or a bad value in a part that is about to be used."""
    engine = module.DeepSpeedEngine

    @wrap(engine, "_configure_optimizer")
    def _training(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        read_training(self._config._param_dict, using=["gradient_clipping", "steps_per_print"])
        return original(self, *args, **kwargs)

    @wrap(engine, "_configure_basic_optimizer")
    def _optimizer(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_optimizer(self)
        return original(self, *args, **kwargs)

    @wrap(engine, "_scheduler_from_config")
    def _scheduler(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_scheduler(self)
        return original(self, *args, **kwargs)

    checkpointing = importlib.import_module(
        "deepspeed.runtime.activation_checkpointing.checkpointing"
    )

    @wrap(checkpointing, "_configure_using_config_file")
    def _checkpointing(original: Function, config: object, *args: Any, **kwargs: Any) -> Any:
        return original(read_training(config, using=["activation_checkpointing"]), *args, **kwargs)
