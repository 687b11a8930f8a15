"""Keeps an optimizer's __del__ from hiding an error in its constructor."""

from __future__ import annotations

from types import ModuleType

from ..patching import Function, optimizer_class, wrap


def guard_del(module: ModuleType) -> None:
    """Skips __del__ if the constructor failed before it loaded the op.

    Otherwise __del__ prints an AttributeError over the real error.
    """

    @wrap(optimizer_class(module), "__del__")
    def _(original: Function, self: object) -> None:
        if any(name.startswith("ds_opt_") for name in vars(self)):
            original(self)
