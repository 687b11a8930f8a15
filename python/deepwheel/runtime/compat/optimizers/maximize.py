"""Gives DeepSpeed's optimizers torch's `maximize` setting."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from ..patching import Function, add_keywords, optimizer_class, wrap


def sign(group: dict[str, Any]) -> float:
    """Returns the factor of a group's gradients: -1 if it maximizes, and else 1."""
    maximize = group.get("maximize", False)
    if isinstance(maximize, str):  # "false" would count as true.
        raise TypeError(f"maximize is {maximize!r}, but must be True or False")
    return -1.0 if maximize else 1.0


def take_maximize(module: ModuleType) -> None:
    """Adds `maximize` to an optimizer's constructor, and so to the params in a config."""
    optimizer = optimizer_class(module)

    @wrap(optimizer, "__init__")
    def _(original: Function, self: Any, *args: Any, maximize: bool = False, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if sign({"maximize": maximize}) < 0:  # Otherwise a checkpoint keeps stock's keys.
            for settings in (self.defaults, *self.param_groups):
                settings.setdefault("maximize", True)

    add_keywords(optimizer.__init__, maximize=(bool, False))
