"""Attention over one tile of whole rows of scores, forward and backward, in float32.

torch runs the matmuls. Our kernel scales, adds the biases and takes the softmax in one pass.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from ..native.abi import Function
from ..native.backward import backward_rows
from ..native.rowwise import Term, map_rows

# A CPU's tile stays in its cache. A GPU's is large enough to hide the launches.
TILE_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}


def without_autocast(like: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(like.device.type, enabled=False)


def dense_floats(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def softmax_(scores: Tensor, scale: float, biases: Sequence[Tensor]) -> Tensor:
    """Replaces the scores by softmax(scale * scores + biases). A wholly masked row gives zeros."""
    terms = [Term("the scores", scores, scale), *(Term("a bias", each) for each in biases)]
    return map_rows(terms, Function.SOFTMAX, out=scores)


def softmax_backward_(gradient: Tensor, probabilities: Tensor) -> Tensor:
    """Replaces the gradient of the probabilities by that of the biased scores."""
    return backward_rows(gradient, Function.SOFTMAX, probabilities, in_place=True)[0]


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    scores: Tensor  # which is that of a bias, before the sum over what it is broadcast along


class Tile(NamedTuple):
    """Some queries, with all the keys and values that they see."""

    query: Tensor  # [outer, inner, queries, size]
    key: Tensor  # [outer, inner, keys, size]
    value: Tensor
    biases: Sequence[Tensor]  # Each broadcasts to [outer, inner, queries, keys].

    @property
    def _scale(self) -> float:
        return float(self.query.shape[-1] ** -0.5)

    def _probabilities(self) -> Tensor:
        return softmax_(self.query @ self.key.mT, self._scale, self.biases)

    def forward(self) -> Tensor:
        return self._probabilities() @ self.value

    def backward(self, gradient: Tensor) -> Gradients:
        probabilities = self._probabilities()
        of_scores = softmax_backward_(gradient @ self.value.mT, probabilities)
        return Gradients(
            query=(of_scores @ self.key).mul_(self._scale),
            key=of_scores.mT @ (self.query * self._scale),
            value=probabilities.mT @ gradient,
            scores=of_scores,
        )
