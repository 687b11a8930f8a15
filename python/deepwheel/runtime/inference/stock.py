"""Tells whether a class still runs the code that torch or transformers gave it.

Libraries for long contexts, steering and faster kernels replace a class's methods, or the functions
of its module. Native code knows only the original arithmetic.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from operator import is_
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_STOCK = ("torch.", "transformers.", "kernels.")  # The last wraps some of transformers' functions.


@functools.cache
def release() -> tuple[int, ...]:
    """Returns the major and the minor version of transformers, which has been imported."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def is_stock_class(kind: type) -> bool:
    return kind.__module__.startswith(_STOCK)


def _home(function: Any) -> str:
    """Returns the module that a function was written in, which functools.wraps cannot fake."""
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def is_stock_function(function: Any) -> bool:
    while function is not None:
        if not inspect.isbuiltin(function) and not _home(function).startswith(_STOCK):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def _innermost(function: Any) -> Any:
    """Returns a function without its decorators. Those of `kernels` keep it only in a closure."""
    inner = inspect.unwrap(function)
    wrapper = type(inner).forward if isinstance(inner, nn.Module) else inner
    if not _home(wrapper).startswith(("kernels.", "transformers.integrations.hub_kernels")):
        return inner
    kept = inspect.getclosurevars(wrapper).nonlocals
    names = kept.keys() & {"func", "fallback_forward", "original_forward"}
    return inspect.unwrap(kept[names.pop()]) if names else inner


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):  # for getattr()
            yield constant


class Code:
    """A class's method, with the methods and the functions of its module that it calls."""

    def __init__(self, kind: type, method: str, is_deep: bool) -> None:
        self.words: set[str] = set()  # every name that the code mentions
        self.methods: set[str] = set()
        self.replaced = ""  # the first piece that is not the original
        self._kind, self._is_deep = kind, is_deep
        self._seen: dict[tuple[object, str], object] = {}
        self._read_method(method)
        self._owners, self._names = zip(*self._seen)

    def is_current(self) -> bool:
        return all(map(is_, map(getattr, self._owners, self._names), self._seen.values()))

    def count_reads(self, attribute: str) -> int:
        """Returns how often the method itself reads an attribute of that name."""
        steps = dis.get_instructions(_innermost(next(iter(self._seen.values()))))
        return sum(each.opname == "LOAD_ATTR" and each.argval == attribute for each in steps)

    def _read_method(self, name: str) -> None:
        self.methods.add(name)
        definer = next(each for each in self._kind.__mro__ if name in vars(each))
        if _home(_innermost(getattr(self._kind, name))) != definer.__module__:
            self.replaced = self.replaced or f"{self._kind.__name__}.{name}"
        self._read(self._kind, name)

    def _read(self, owner: Any, name: str) -> None:
        function = self._seen[owner, name] = getattr(owner, name)
        if not is_stock_function(function):
            self.replaced = self.replaced or f"{owner.__name__}.{name}"
        inner = _innermost(function)
        is_elsewhere = inspect.ismodule(owner) and _home(inner) != owner.__name__
        if not isinstance(inner, FunctionType) or is_elsewhere:
            return
        words, module = {*_words(inner.__code__)}, sys.modules.get(_home(inner))
        self.words |= words
        for word in sorted(words) if self._is_deep and not self.replaced else ():
            is_method = inspect.isfunction(getattr(self._kind, word, None))
            if is_method and word not in self.methods and not hasattr(nn.Module, word):
                self._read_method(word)
            value = inner.__globals__.get(word)
            if callable(value) and not inspect.isclass(value) and (module, word) not in self._seen:
                self._read(module, word)


_known: dict[tuple[type, str, bool], Code] = {}


def code_of(kind: type, method: str = "forward", *, is_deep: bool = True) -> Code:
    """Returns the method as it is now. Unless `is_deep`, what it calls is left out."""
    code = _known.get((kind, method, is_deep))
    if code is None or not code.is_current():
        code = _known[kind, method, is_deep] = Code(kind, method, is_deep)
    return code


def has_stock_method(kind: type, method: str) -> bool:
    """Whether a stock class has that method, and nobody has replaced it."""
    is_there = is_stock_class(kind) and any(method in vars(each) for each in kind.__mro__)
    return is_there and not code_of(kind, method, is_deep=False).replaced
