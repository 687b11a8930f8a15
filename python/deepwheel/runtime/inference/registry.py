"""The families of models that native code can run. Each file in families/ adds to them."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from .arithmetic import stock_name
from .builder import Buffer, Builder
from .classes import plain_class
from .parts import Part
from .stock import is_stock_class

Description = Callable[[Builder, Part, Buffer], Buffer]


class Ends(NamedTuple):
    """The names of a stack's own modules, if all that its forward does is to call them in turn."""

    words: str
    positions: str  # It makes the RoPE tables, or else a vector that is added to the word's.
    norm: str


ROTARY_ENDS = Ends("embed_tokens", "rotary_emb", "norm")


class Family(NamedTuple):
    name: str
    stack: str  # the class of transformers whose forward loops over the layers
    layer: str
    describe: Description
    arguments: tuple[str, ...]  # of a layer's call, which it understands beyond the usual ones
    is_causal: bool
    ends: Ends | None


_families: list[Family] = []


def family(
    name: str,
    stack: str,
    layer: str,
    arguments: tuple[str, ...] = (),
    is_causal: bool = True,
    ends: Ends | None = None,
) -> Callable[[Description], Description]:
    """Decorates a function that lists the steps of one layer, and returns the layer's output."""

    def register(describe: Description) -> Description:
        _families.append(Family(name, stack, layer, describe, arguments, is_causal, ends))
        return describe

    return register


@functools.cache
def families() -> list[Family]:
    package = importlib.import_module(f"{__package__}.families")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return _families


def family_of_layer(module: nn.Module) -> Family | None:
    name = stock_name(module)
    return next((each for each in families() if each.layer == name), None)


def family_of_stack(module: nn.Module) -> Family | None:
    """Returns the family of a stack, or of a subclass of one."""
    names = {each.__name__ for each in plain_class(module).__mro__ if is_stock_class(each)}
    return next((each for each in families() if each.stack in names), None)
