"""Keeps an optimizer's clean-up from hiding the error that matters."""

from __future__ import annotations

from types import ModuleType

from ..patching import Function, optimizer_class, wrap


def guard_del(module: ModuleType) -> None:
    """After a failed constructor, __del__ prints an AttributeError over the real error."""

    @wrap(optimizer_class(module), "__del__")
    def _(original: Function, self: object) -> None:
        if any(name.startswith("ds_opt_") for name in vars(self)):
            original(self)
