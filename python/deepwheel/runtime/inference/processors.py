"""Spares generate() work that transformers' logits processors repeat at every token.

Some search the whole vocabulary for suppressed tokens: Whisper always has some, and min_new_tokens
suppresses the end of the text. With a small model, that is a tenth to a fifth of a token's time.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .stock import has_stock_method

# Whether each of transformers' processors acts on a sequence of that length
_IS_DUE: dict[str, Callable[[Any, int], bool]] = {
    "SuppressTokensLogitsProcessor": lambda own, length: True,
    "SuppressTokensAtBeginLogitsProcessor": lambda own, length: length == own.begin_index,
    "MinLengthLogitsProcessor": lambda own, length: length < own.min_length,
    "MinNewTokensLengthLogitsProcessor": lambda own, length: (
        length - own.prompt_length_to_skip < own.min_new_tokens
    ),
}


@functools.cache
def _remembering(kind: Any) -> Any:
    """Returns a subclass that asks the processor only once which tokens it suppresses."""

    def call(self: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not _IS_DUE[kind.__name__](self, input_ids.shape[-1]):
            return scores.clone()
        if (key := (scores.shape[-1], scores.device)) not in self.suppressed:
            found = kind.__call__(self, input_ids, torch.zeros_like(scores[:1]))
            self.suppressed[key] = found[0].isinf().nonzero()[:, 0]
        return scores.index_fill(-1, self.suppressed[key], -torch.inf)

    members = {"__slots__": ("suppressed",), "__call__": call, "stock_class": kind}
    return type(kind.__name__, (kind,), members)


def _is_stock(kind: type) -> bool:
    return has_stock_method(kind, "__call__")


def _quicker(processor: object) -> object:
    kind: Any = type(processor)
    if kind.__name__ not in _IS_DUE or not _is_stock(kind):
        return processor
    twin = object.__new__(_remembering(kind))
    twin.__dict__, twin.suppressed = vars(processor), {}  # It follows a change to the original.
    return twin


@functools.lru_cache(maxsize=64)
def _takes_no_options(method: Any) -> bool:
    return inspect.isfunction(method) and len(inspect.signature(method).parameters) == 3


@functools.cache
def _quicker_list(kind: Any) -> Any:
    """Returns a subclass of the list of processors that reads each one's signature only once."""

    def call(self: Any, input_ids: Tensor, scores: Tensor, **options: Any) -> Any:
        if not all(_takes_no_options(type(each).__call__) for each in self):
            return kind.__call__(self, input_ids, scores, **options)
        for processor in self:
            scores = processor(input_ids, scores)
        return scores

    return type(kind.__name__, (kind,), {"__call__": call, "stock_class": kind})


def quicker(processors: Any) -> Any:
    """Returns a list of processors that gives the same scores as transformers' list does."""
    kind: Any = type(processors)
    return _quicker_list(kind)(map(_quicker, processors)) if _is_stock(kind) else processors


def is_self_contained(listed: Any) -> bool:
    """Whether a list of logits processors or stopping criteria runs only stock code."""
    return all(
        _is_stock(vars(type(each)).get("stock_class", type(each)))
        and not any(map(callable, vars(each).values()))
        for each in (listed, *listed)
    )
