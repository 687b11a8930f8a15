"""Spares generate() the search of the whole vocabulary for suppressed tokens, at every token.

Whisper always suppresses some. With its smallest model, the search is a fifth of a token's time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .classes import Injected
from .stock import code_of, is_stock_class


class _Remembering:
    """Asks transformers' SuppressTokensLogitsProcessor once, since its answer never changes."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self._mask: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._mask is None:
            self._mask = self._processor(input_ids, torch.zeros_like(scores[:1])).isinf()
        return scores.masked_fill(self._mask, -torch.inf)


class _OnlyAtTheBeginning:
    """Asks transformers' SuppressTokensAtBeginLogitsProcessor only when it would do something."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        is_due = input_ids.shape[-1] == self._processor.begin_index
        return self._processor(input_ids, scores) if is_due else scores


_QUICKER: dict[str, type] = {
    "SuppressTokensLogitsProcessor": _Remembering,
    "SuppressTokensAtBeginLogitsProcessor": _OnlyAtTheBeginning,
}


def _quicker(processor: object) -> object:
    kind = type(processor)
    is_known = kind.__name__ in _QUICKER and is_stock_class(kind)
    if not is_known or code_of(kind, "__call__", is_deep=False).replaced:
        return processor
    return _QUICKER[kind.__name__](processor)


class Suppressing(Injected):
    """A model of transformers that generates."""

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        processors = self.plain_class._get_logits_processor(self, *args, **kwargs)  # type: ignore[attr-defined]
        return type(processors)(map(_quicker, processors))
