"""Helpers that monkey-patch a DeepSpeed module. Each raises if its target no longer exists."""

from __future__ import annotations

import builtins
import functools
import inspect
import marshal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap(owner: object, name: str) -> Callable[[Function], None]:
    """Decorates `new(original, *arguments)`, which then takes the place of `owner.name`."""
    original = getattr(owner, name)

    def install(new: Function) -> None:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return new(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


def replace(owner: object, **values: object) -> None:
    """Sets attributes of `owner`. Raises AttributeError if one does not exist already."""
    for name, value in values.items():
        getattr(owner, name)
        setattr(owner, name, value)


@contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets `owner.name` to `value` for the duration of the block."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def overridden(instance: object, **values: object) -> Iterator[None]:
    """Gives one instance its own attributes or methods for the duration of the block."""
    own = vars(instance)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(earlier)


def optimizer_class(module: ModuleType) -> Any:
    """Returns the optimizer class that the module defines."""
    for value in vars(module).values():
        is_own_class = isinstance(value, type) and value.__module__ == module.__name__
        if is_own_class and hasattr(value, "add_param_group"):
            return value
    raise LookupError("it defines no optimizer")


def add_keywords(function: Any, **keywords: tuple[type, object]) -> None:
    """Shows a wrapper's own keywords in its signature, each with its type and default."""
    signature = inspect.signature(function)
    added = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in keywords.items()
    )
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])


def require_mention(module: Any, name: str) -> None:
    """Raises LookupError unless the module's bytecode contains `name`.

    It is for a module that has not run yet, and so has no attributes to check.
    """
    if name.encode() not in marshal.dumps(module.__loader__.get_code(module.__name__)):
        raise LookupError(f"it does not use {name}")


def own_builtins(module: Any) -> dict[str, Any]:
    """Gives the module a private copy of the builtins, and returns it.

    Changes to the copy affect only the functions that this module has yet to define.
    """
    present = vars(module).get("__builtins__", builtins)
    if present is builtins or present is vars(builtins):
        module.__builtins__ = dict(vars(builtins))
    return module.__builtins__  # type: ignore[no-any-return]


def substitute_import(module: Any, name: str, substitute: object) -> None:
    """Makes `import name` give `substitute` in this module only. It must not have run yet."""
    require_mention(module, name)

    def import_(wanted: str, *args: Any, **kwargs: Any) -> object:
        return substitute if wanted == name else builtins.__import__(wanted, *args, **kwargs)

    own_builtins(module)["__import__"] = import_
