"""Reads a config wherever one enters DeepSpeed."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from ..patching import Function, wrap
from .reading import read_inference, read_training


def read_as_typed(module: ModuleType) -> None:
    """Gives DeepSpeedConfig, which every engine and zero.Init make, a checked copy of the config.

    It must be a copy even if nothing is converted, since DeepSpeed removes keys from it.
    """

    @wrap(module.DeepSpeedConfig, "__init__")
    def _(original: Function, self: Any, config: object, *args: Any, **kwargs: Any) -> None:
        original(self, read_training(config), *args, **kwargs)


def _once_defined(package: ModuleType, name: str, change: Callable[[], None]) -> None:
    """Calls `change` at the first look at the package after it has defined `name`.

    The hook cannot run anything after deepspeed/__init__.py, since that file installs it.
    """
    names, usual = vars(package), type(package)

    def look(self: ModuleType, attribute: str) -> Any:
        if name in names:
            self.__class__ = usual
            change()
        return usual.__getattribute__(self, attribute)

    package.__class__ = type(usual.__name__, (usual,), {"__getattribute__": look})


def _initialize(original: Function, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    for name in ("config", "config_params"):
        if call.arguments.get(name) is not None:
            call.arguments[name] = read_training(call.arguments[name])
    options: Any = call.arguments.get("args")
    with ExitStack() as afterwards:
        if (given := getattr(options, "deepspeed_config", None)) is not None:
            copy = read_training(given)
            with suppress(AttributeError):  # If it is frozen, DeepSpeedConfig reads the config.
                options.deepspeed_config = copy
                afterwards.callback(setattr, options, "deepspeed_config", given)
        return original(*call.args, **call.kwargs)


def _init_inference(original: Function, model: object, config: object = None, **kwargs: Any) -> Any:
    copy = read_inference({} if config is None else config)
    return original(model, copy, **read_inference(kwargs))


def read_arguments(module: ModuleType) -> None:
    """Reads the config of initialize() and of init_inference() before they look inside it."""
    package = sys.modules["deepspeed"]

    def wrap_both() -> None:
        wrap(package, "initialize")(_initialize)
        wrap(package, "init_inference")(_init_inference)

    _once_defined(package, "init_inference", wrap_both)
