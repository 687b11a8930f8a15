"""Turns a module into an instance of a subclass, in place."""

from __future__ import annotations

import copy
import copyreg
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..native import executor
from ..native.tensors import DTYPE_CODES, is_plain
from .stock import code_of

_is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)
is_dynamo_compiling = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", _is_compiling
)
_ROLE = "An injected layer's input, weight or cache"


class Injected(nn.Module):
    """Comes before the plain class among the subclass's bases."""

    plain_class: type[nn.Module]
    is_unpatched: Callable[[], bool]  # whether the subclass still has the forward that we gave it

    def _get_name(self) -> str:
        return f"Injected{type(self).__name__}"

    def plain_state(self) -> dict[str, Any]:
        state = {key: each for key, each in vars(self).items() if not key.startswith("_deepwheel")}
        if not has_own(self, "forward"):
            state.pop("forward", None)
        return state

    def plain_twin(self) -> nn.Module:
        twin = object.__new__(self.plain_class)
        vars(twin).update(self.plain_state())
        return twin

    def runs_stock_code(self) -> bool:
        """Whether nobody has replaced the plain class's forward, or what that calls."""
        return not code_of(self.plain_class).replaced

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A saved model is the plain one, so that it opens without us."""
        make = copyreg._reconstructor  # type: ignore[attr-defined]
        return make, (self.plain_class, object, None), self.plain_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> Injected:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


@functools.cache
def _subclass(mixin: Any, plain: Any, *marks: type) -> Any:
    @functools.wraps(plain.forward)
    def forward(self: Injected, *args: Any, **kwargs: Any) -> Any:
        return mixin.forward(self, *args, **kwargs)

    # transformers and PEFT go by a class's name and module, and by the signature of its forward.
    members = {"plain_class": plain, "__module__": plain.__module__}
    if "forward" in vars(mixin) and parameter_names(mixin) != parameter_names(plain):
        members["forward"] = forward
    kind: Any = type(plain.__name__, (mixin, plain, *marks), members)
    first = kind.forward
    kind.is_unpatched = staticmethod(lambda: kind.forward is first)
    return kind


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Returns the class that a module had before injection, or else its own."""
    plain: type[nn.Module] = vars(type(module)).get("plain_class", type(module))
    return plain


def _parameter_names(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


# The names of the parameters of a class's forward
parameter_names: Callable[[Any], tuple[str, ...]] = functools.cache(_parameter_names)


def has_own(module: nn.Module, method: str) -> bool:
    """Whether the instance overrides a method.

    Some releases of transformers leave the class's own method there, which does not count.
    """
    own = vars(module).get(method)
    same = getattr(own, "__func__", False) is getattr(type(module), method, None)
    return own is not None and not (same and own.__self__ is module)


def become(module: nn.Module, mixin: type[Injected] | None, *marks: type) -> None:
    """Gives the module a subclass of its plain class, or with no mixin that class again."""
    if not has_own(module, "forward"):
        vars(module).pop("forward", None)
    plain = plain_class(module)
    if issubclass(plain, Injected):  # Someone has made a subclass of ours.
        return
    module.__class__ = _subclass(mixin, plain, *marks) if mixin else plain  # type: ignore[arg-type]


def is_traced() -> bool:
    """A tracer would not see our calls, and would record their results as constants."""
    return _is_compiling() or torch._C._get_tracing_state() is not None


def can_read(x: Tensor, *others: Tensor | None) -> bool:
    """Whether native code may stand in for torch on this input, with these weights."""
    if is_traced() or not isinstance(x, Tensor) or x.dtype not in DTYPE_CODES:
        return False
    device, wants_gradients = x.device, torch.is_grad_enabled()
    return executor.is_supported(device) and all(
        each.device == device
        and is_plain(each, _ROLE)
        and not (wants_gradients and each.requires_grad)
        for each in (x, *others)
        if each is not None
    )


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if hasattr(torch, "get_autocast_dtype"):  # torch 2.4
        is_on = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if is_on else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
