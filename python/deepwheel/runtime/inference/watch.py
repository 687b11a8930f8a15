"""Notices any change to what a program was built from.

It runs before every token, so each check is one pass in C over a flat list.
"""

from __future__ import annotations

from collections.abc import Callable, Sized
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .stock import Code

_FORM = attrgetter("dtype", "nbytes")


class Watch:
    """What has been looked at so far. It holds no weight, so that none outlives its replacement."""

    def __init__(self) -> None:
        self._owners: list[dict[Any, Any]] = []
        self._keys: list[object] = []
        self._values: list[object] = []
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._modules: list[nn.Module] = []
        self._classes: list[type] = []
        self._weight_owners: list[dict[str, Any]] = []
        self._weight_names: list[str] = []
        self._looks: tuple[list[Any], ...] = [], [], [], [], []
        self._codes: set[Code] = set()
        self._probes: dict[Callable[[], object], object] = {}

    def entry(self, owner: dict[Any, Any], key: object) -> None:
        self._owners.append(owner)
        self._keys.append(key)
        self._values.append(dict.get(owner, key))

    def size(self, container: Sized) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def code(self, code: Code) -> None:
        self._codes.add(code)

    def probe(self, read: Callable[[], Any]) -> Any:
        """Returns read(), which must go on giving an equal value."""
        return self._probes.setdefault(read, read())

    def module(self, module: nn.Module) -> None:
        """Watches its class, mode, hooks, children and weights, and for any new attribute."""
        own = vars(module)
        self._modules.append(module)
        self._classes.append(type(module))
        self.size(own)
        for name in ("training", "forward", "_compiled_call_impl"):
            if name in own:
                self.entry(own, name)
        for name in ("_forward_pre_hooks", "_forward_hooks", "_modules"):
            if own[name] or name != "_modules":
                self._contents(own, name)
        if module._parameters:
            self.entry(own, "_parameters")
        for name, weight in dict.items(module._parameters):
            if weight is None:
                self.entry(module._parameters, name)
            else:
                self._weight(module._parameters, name)

    def _contents(self, owner: dict[str, Any], name: str) -> None:
        self.entry(owner, name)
        self.size(owner[name])
        for key in owner[name]:
            self.entry(owner[name], key)

    def _weight(self, owner: dict[str, Any], name: str) -> None:
        self._weight_owners.append(owner)
        self._weight_names.append(name)
        for column, values in zip(self._looks, self._look([dict.get(owner, name)])[1]):
            column += values

    def weights(self) -> list[Any]:
        return [*map(dict.get, self._weight_owners, self._weight_names)]

    @staticmethod
    def _look(weights: list[Any]) -> tuple[list[Any], tuple[list[Any], ...]]:
        try:
            storages = [*map(Tensor.untyped_storage, weights)]
            return storages, (
                [*map(type, weights)],
                [*map(Tensor.data_ptr, weights)],
                [*map(len, storages)],  # One that was freed can come back smaller, in its place.
                [*map(Tensor.stride, weights)],
                [*map(_FORM, weights)],
            )
        except (TypeError, RuntimeError):  # None, or a tensor with no storage
            return [], ([None],) * 5

    def hold(self) -> list[Any] | None:
        """Returns the weights' storages, which keep them alive, or None if anything has changed."""
        is_same = (
            all(map(is_, map(dict.get, self._owners, self._keys), self._values))
            and [*map(len, self._sized)] == self._sizes
            and [*map(type, self._modules)] == self._classes
            and all(map(Code.is_current, self._codes))
            and all(read() == value for read, value in self._probes.items())
        )
        storages, looks = self._look(self.weights())
        return storages if is_same and looks == self._looks else None
