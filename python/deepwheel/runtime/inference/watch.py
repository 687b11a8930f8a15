"""Notices any change to what a program was built from.

It runs before every token, so each check is one pass in C over a flat list.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..native import objects
from .stock import Code

_ALWAYS = ("_forward_pre_hooks", "_forward_hooks")
_IF_SET = ("_parameters", "_modules", "_buffers", "forward", "_compiled_call_impl")


class Watch:
    """What has been looked at so far. It holds no weight, so that none outlives its replacement."""

    def __init__(self, layers: nn.Module | None = None) -> None:
        """Starts with all the layers' weights, so that even another thread's change is seen."""
        self._entries = objects.Entries()
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._codes: set[Code] = set()
        self._probes: dict[Callable[[], object], object] = {}
        owners = (each._parameters for each in (() if layers is None else layers.modules()))
        places = [(own, key) for own in owners for key, each in dict.items(own) if each is not None]
        self._owners, self._names = [own for own, _ in places], [key for _, key in places]
        self._looks = self._look_at_weights()[1]

    def entry(self, owner: dict[Any, Any], key: object) -> None:
        self._entries.add(owner, key)

    def entries(self, owner: dict[Any, Any]) -> None:
        """Watches all of a dict."""
        self._entries.add_size(owner)
        for key in owner:
            self.entry(owner, key)

    def code(self, code: Code) -> None:
        self._codes.add(code)

    def probe(self, read: Callable[[], Any]) -> Any:
        """Returns read(), which must go on giving an equal value."""
        return self._probes.setdefault(read, read())

    def module(self, module: nn.Module) -> None:
        """Watches its class, hooks and children, and for any new attribute or weight."""
        own = vars(module)
        self._modules.append(module)
        self._classes.append(type(module))
        self._entries.add_size(own)
        for name in (*_ALWAYS, *filter(own.get, _IF_SET)):
            self.entry(own, name)
        for owner in (module._forward_pre_hooks, module._forward_hooks, module._modules):
            for key in owner:
                self.entry(owner, key)
        for name, weight in dict.items(module._parameters):
            if weight is None:
                self.entry(module._parameters, name)

    def weights(self) -> list[Any]:
        return [*map(dict.get, self._owners, self._names)]

    def _look_at_weights(self) -> tuple[list[Any], object]:
        weights = self.weights()
        try:
            storages = [*map(Tensor.untyped_storage, weights)]
            # A storage that was freed can come back smaller, at the same address.
            return storages, (objects.locate(weights), [*map(len, storages)], {*map(type, weights)})
        except (TypeError, ValueError, RuntimeError, BufferError):  # None, or no plain memory
            return [], [*map(id, weights), *(getattr(each, "device", None) for each in weights)]

    def hold(self) -> list[Any] | None:
        """Returns the weights' storages, which keep them alive, or None if anything has changed."""
        storages, looks = self._look_at_weights() if self._owners else ([], self._looks)
        is_same = (
            looks == self._looks
            and self._entries.hold()
            and [*map(type, self._modules)] == self._classes
            and all(map(Code.is_current, self._codes))
            and all(read() == value for read, value in self._probes.items())
        )
        return storages if is_same else None
