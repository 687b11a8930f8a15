"""Routes DeepSpeed's op builders to our ops, and away from the compiler."""

from __future__ import annotations

import contextvars
import functools
from types import ModuleType
from typing import Any

from ... import ops
from ...gaps import advice
from .. import hook
from ..patching import Function, wrap

# The builders in op_builder's own folder, by class name. The CPU accelerator knows only a few.
_general_builders: dict[str, type] = {}
_in_explicit_load = contextvars.ContextVar("in_explicit_load", default=False)


def _package_of(builder_class: type) -> str:
    return builder_class.__module__.removeprefix("deepspeed.ops.").rpartition(".")[0]


def _is_supplied(builder: Any) -> bool:
    # Other accelerators keep their builders in folders of their own, under the same op names.
    package = _package_of(type(builder))
    for_other_device = package.startswith("op_builder.") and package != "op_builder.cpu"
    return builder.name in ops.SUPPLIED and not for_other_device


def _is_deepspeeds(builder: Any) -> bool:
    """Whether the builder is DeepSpeed's. An application's own builders are left alone."""
    return _package_of(type(builder)).partition(".")[0] == "op_builder"


def _refusal(name: str) -> str:
    return (
        f"The DeepSpeed op {name!r} is not available, and deepwheel compiles nothing. "
        f"{advice(name)} Stock DeepSpeed can compile it, and deepwheel.activate() supplies our ops "
        "there too."
    )


def _load(original: Function, builder: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_supplied(builder):
        return ops.load(builder.name)
    if _is_deepspeeds(builder) and not hook.may_compile():
        raise RuntimeError(_refusal(builder.name))
    token = _in_explicit_load.set(True)
    try:
        return original(builder, *args, **kwargs)
    finally:
        _in_explicit_load.reset(token)


def _is_compatible(original: Function, builder: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_supplied(builder):
        return True
    # DeepSpeed's own check runs a compiler, and a True result makes it compile shm_comm unasked.
    ask = _in_explicit_load.get() or not _is_deepspeeds(builder)
    return ask and original(builder, *args, **kwargs)


_METHODS = {"load": _load, "jit_load": _load, "is_compatible": _is_compatible}


def _take_over(builder_class: type) -> None:
    if _package_of(builder_class) == "op_builder":
        _general_builders.setdefault(builder_class.__name__, builder_class)
    for name, replacement in _METHODS.items():
        if name in vars(builder_class):
            wrap(builder_class, name)(replacement)


def supply_ops(module: ModuleType) -> None:
    """Makes op builders load our ops. In our wheels, DeepSpeed's other ops raise an error.

    Stock builders compile their op, or probe for a compiler.
    """
    base = module.OpBuilder
    if missing := _METHODS.keys() - vars(base).keys():
        raise LookupError(f"OpBuilder has no {', '.join(sorted(missing))}")
    for value in vars(module).values():
        if isinstance(value, type) and issubclass(value, base):
            _take_over(value)
    # Subclasses override these methods, and most are defined later.
    base.__init_subclass__ = classmethod(lambda subclass: _take_over(subclass))


@functools.cache
def _naming_placeholder(placeholder: type, op: str) -> type:
    def load(self: object, verbose: bool = True) -> None:
        raise ValueError(
            f"The DeepSpeed op {op!r} is not available on the CPU accelerator. {advice(op)}"
        )

    named: Any = type(placeholder.__name__, (placeholder,), {"__module__": placeholder.__module__})
    named.load = load  # Set afterwards, so that _take_over() leaves it alone.
    return named  # type: ignore[no-any-return]


def offer_on_cpu(module: ModuleType) -> None:
    """Gives the CPU accelerator a builder for each of our ops, and clear errors for the rest.

    Stock lacks builders for some of our ops, and refuses other ops without naming them.
    """

    @wrap(module.CPU_Accelerator, "get_op_builder")
    def _(original: Function, accelerator: object, class_name: str) -> Any:
        found = original(accelerator, class_name)
        general = _general_builders.get(class_name)
        if found.__name__ != "NotImplementedBuilder" or not hasattr(general, "NAME"):
            return found
        op = general.NAME  # type: ignore[union-attr]
        return general if op in ops.SUPPLIED else _naming_placeholder(found, op)
