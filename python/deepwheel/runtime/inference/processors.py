"""Spares generate() the search of the whole vocabulary for suppressed tokens, at every token.

Whisper always suppresses some, and min_new_tokens suppresses the end of the text. With a small
model, the search is a tenth to a fifth of a token's time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .classes import Injected
from .stock import code_of, is_stock_class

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

    return type(kind.__name__, (kind,), {"__slots__": ("suppressed",), "__call__": call})


def _quicker(processor: object) -> object:
    kind: Any = type(processor)
    is_known = kind.__name__ in _IS_DUE and is_stock_class(kind)
    if not is_known or code_of(kind, "__call__", is_deep=False).replaced:
        return processor
    twin = object.__new__(_remembering(kind))
    twin.__dict__, twin.suppressed = vars(processor), {}  # It follows a change to the original.
    return twin


class Suppressing(Injected):
    """A model of transformers that generates."""

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = self.plain_class._get_logits_processor(self, *args, **kwargs)  # type: ignore[attr-defined]
        return type(processors)(map(_quicker, processors))
