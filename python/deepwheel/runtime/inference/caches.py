"""Reads and extends the KV caches of transformers, whichever release they come from.

A cache's tensors are one flat list: the first layer's keys, its values, the next layer's keys, and
so on. The list is empty if the cache is.
"""

from __future__ import annotations

import sys
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor

from .reasons import Routine, Unfit
from .stock import code_of

_PAIR = attrgetter("keys", "values")


def _stock(name: str) -> Any:
    return getattr(sys.modules.get("transformers.cache_utils"), name, None)


def _require_stock(kind: type, *names: str) -> None:
    if kind not in map(_stock, names):
        raise Unfit(f"its cache is a {kind.__name__}, which does more than append")
    if replaced := code_of(kind, "update", is_deep=False).replaced:
        raise Unfit(f"{replaced} has been replaced")


def _all_or_none(tensors: list[Any], layers: int) -> list[Tensor]:
    if not any(isinstance(each, Tensor) and each.numel() for each in tensors):
        return []
    if len(tensors) != 2 * layers or {*map(type, tensors)} != {Tensor}:
        raise Unfit("its cache does not hold two plain tensors for each layer")
    return tensors


class Pairs:
    """No cache, or a tuple with a pair for each layer. The layers return the longer pairs."""

    def __init__(self, cache: Any, layers: int) -> None:
        self.cache = cache
        self.windows = (0,) * layers  # the most positions that each layer keeps, or 0 for all
        self.tensors = _all_or_none(self._read(layers), layers)

    def _read(self, layers: int) -> list[Any]:
        return [*chain.from_iterable(each or () for each in self.cache or ())]

    def write(self, tensors: list[Tensor], count: int) -> None:
        """Stores the tensors, which have `count` more tokens."""


class TwoLists(Pairs):
    """A DynamicCache up to transformers 4.53."""

    def _read(self, layers: int) -> list[Any]:
        return [*chain.from_iterable(zip(self.cache.key_cache[:layers], self.cache.value_cache))]

    def write(self, tensors: list[Tensor], count: int) -> None:
        cache, layers = self.cache, len(self.windows)
        cache.key_cache[:layers], cache.value_cache[:layers] = tensors[::2], tensors[1::2]
        for counter in {"seen_tokens", "_seen_tokens"} & vars(cache).keys():
            vars(cache)[counter] += count


class Layered(Pairs):
    """A later DynamicCache. A layer of it that has a sliding window keeps only that."""

    def _read(self, layers: int) -> list[Any]:
        held, sliding = self.cache.layers[:layers], _stock("DynamicSlidingWindowLayer")
        for kind in (kinds := {*map(type, held)}):
            _require_stock(kind, "DynamicLayer", "DynamicSlidingWindowLayer")
        if sliding in kinds:
            windows = [each.sliding_window - 1 if type(each) is sliding else 0 for each in held]
            self.windows = (*windows, *self.windows[len(held) :])
            for layer in (each for each in held if type(each) is sliding):
                if getattr(layer, "record_past", False) or layer.sliding_window < 2:
                    raise Routine("its cache keeps positions from before its sliding window")
        return [*chain.from_iterable(map(_PAIR, held))]

    def _start(self, empty: Tensor) -> None:
        """Makes and starts the cache's layers, as its first update does."""
        layers = self.cache.layers
        for index, window in enumerate(self.windows):
            if 0 < index < len(layers) and not window and not self.windows[index - 1]:
                vars(layers[index]).update(vars(layers[index - 1]))  # An update is far slower.
            else:
                self.cache.update(empty, empty, index)

    def write(self, tensors: list[Tensor], count: int) -> None:
        if not self.tensors:
            self._start(tensors[0][:, :, :0])
        each = iter(tensors)
        for layer, window, keys, values in zip(self.cache.layers, self.windows, each, each):
            layer.keys, layer.values = keys, values
            if window:
                layer.cumulative_length += count


def open_cache(cache: Any, layers: int) -> Pairs:
    """Raises Unfit for a cache that does more than append: a static, quantized or offloaded one."""
    if cache is None or type(cache) in (tuple, list):
        return Pairs(cache, layers)
    _require_stock(type(cache), "DynamicCache")
    state = vars(cache)
    if state.get("offloading") or state.get("cache_processor") or "update" in state:
        raise Unfit("its cache is offloaded, or does more than append")
    return TwoLists(cache, layers) if "key_cache" in state else Layered(cache, layers)


class Encoded:
    """The encoder's keys and values in a decoder's cache. There are none until its first call."""

    def __init__(self, cache: Any, layers: int) -> None:
        self._marks = {} if cache is None else cache.is_updated
        self._held = open_cache(None if cache is None else cache.cross_attention_cache, layers)
        self.tensors = self._held.tensors
        if {bool(self._marks.get(layer)) for layer in range(layers)} != {bool(self.tensors)}:
            raise Routine("its cache has the encoder's keys and values only in part")

    def write(self, tensors: list[Tensor]) -> None:
        if not self.tensors:
            self._held.write(tensors, tensors[0].shape[2])
            self._marks.update(dict.fromkeys(range(len(tensors) // 2), True))


def open_both(cache: Any, layers: int) -> tuple[Pairs, Encoded]:
    """Returns a decoder's own cache, and what it holds of the encoder."""
    if cache is not None and type(cache) is not _stock("EncoderDecoderCache"):
        raise Unfit(f"its cache is a {type(cache).__name__}, with no place for the encoder")
    own = None if cache is None else cache.self_attention_cache
    return open_cache(own, layers), Encoded(cache, layers)
