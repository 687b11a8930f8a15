"""Reads and extends the caches that transformers passes to a layer."""

from __future__ import annotations

import sys
from typing import Any, Union

from torch import Tensor

from ..native.kv_cache import KVCache


def _is_stock(instance: object, name: str) -> bool:
    return type(instance) is getattr(sys.modules.get("transformers.cache_utils"), name, None)


def _held(keys: Tensor | None, values: Any) -> KVCache | None:
    return None if keys is None or not keys.numel() else (keys, values)


class OwnPair:
    """No cache, or the layer's own keys and values, which it returns made longer."""

    @staticmethod
    def read(cache: Any, index: Any) -> KVCache | None:
        return None if cache is None else _held(*cache)

    @staticmethod
    def extend(cache: Any, index: Any, pair: KVCache, past: int) -> object:
        return pair


class TwoLists:
    """A DynamicCache up to transformers 4.53."""

    @staticmethod
    def read(cache: Any, index: Any) -> KVCache | None:
        if index >= len(cache.key_cache) or not isinstance(cache.key_cache[index], Tensor):
            return None
        return _held(cache.key_cache[index], cache.value_cache[index])

    @staticmethod
    def extend(cache: Any, index: Any, pair: KVCache, past: int) -> object:
        if not past:
            cache.update(*pair, index)
            return cache
        cache.key_cache[index], cache.value_cache[index] = pair
        for counter in {"seen_tokens", "_seen_tokens"} & vars(cache).keys() if index == 0 else ():
            vars(cache)[counter] += pair[0].shape[2] - past
        return cache


class Layered:
    """A later DynamicCache."""

    @staticmethod
    def read(cache: Any, index: Any) -> KVCache | None:
        if index >= len(cache.layers):
            return None
        return _held(cache.layers[index].keys, cache.layers[index].values)

    @staticmethod
    def extend(cache: Any, index: Any, pair: KVCache, past: int) -> object:
        if past:
            cache.layers[index].keys, cache.layers[index].values = pair
        else:
            cache.update(*pair, index)
        return cache


Kind = type[Union[OwnPair, TwoLists, Layered]]


def kind_of(cache: Any, index: int | None) -> Kind | None:
    """None for a cache that does more than append: a static, quantized or offloaded one."""
    if cache is None or (type(cache) in (tuple, list) and len(cache) == 2):
        return OwnPair
    if index is None or not _is_stock(cache, "DynamicCache"):
        return None
    state = vars(cache)
    if "key_cache" in state:
        return TwoLists
    if state.get("offloading") or state.get("cache_processor") or "layers" not in state:
        return None
    layers = state["layers"]
    return Layered if index >= len(layers) or _is_stock(layers[index], "DynamicLayer") else None
