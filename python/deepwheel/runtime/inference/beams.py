"""Reorders a beam search's KV cache in place, from the position at which its beams differ."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

from ..native import interrupts, kv_cache
from .caches import open_cache
from .reasons import Unfit
from .stock import has_stock_method

_MOST_ROWS = 64  # The table of common positions grows with the square.


class _Beams:
    def __init__(self, cache: Any, layers: int, rows: int) -> None:
        self._cache, self._layers = cache, layers
        self._is_private = not cache.get_seq_length()  # The caller may hold its first tensors.
        self._common = [[0] * rows] * rows  # how many positions two rows are known to start with

    def reorder(self, rows: Tensor) -> None:
        cache, common, sources = self._cache, self._common, rows.tolist()
        length, is_done = cache.get_seq_length(), False
        with suppress(Unfit):
            opened = open_cache(cache, self._layers)
            if self._is_private and opened.tensors and not any(opened.windows):
                moves = (common[row][source] for row, source in enumerate(sources) if row != source)
                with interrupts.deferred():
                    is_done = kv_cache.reorder(opened.tensors, rows, min(moves, default=length))
        if not is_done:
            type(cache).reorder_cache(cache, rows)
        self._is_private = True
        self._common = [[length if a == b else common[a][b] for b in sources] for a in sources]


@contextmanager
def reordering_in_place(cache: Any, layers: int, rows: int) -> Iterator[None]:
    """Replaces the cache's reorder_cache(). No code in the block may keep or change its tensors."""
    kinds = {type(cache), *map(type, getattr(cache, "layers", ()))}
    is_stock = all(has_stock_method(kind, "reorder_cache") for kind in kinds)
    if not is_stock or "reorder_cache" in vars(cache) or rows > _MOST_ROWS:
        yield
        return
    try:
        cache.reorder_cache = _Beams(cache, layers, rows).reorder
        yield
    finally:
        vars(cache).pop("reorder_cache", None)
