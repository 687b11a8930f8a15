"""The injected norms, activation and table of positions, for what the stack call leaves out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..native.abi import Function
from ..native.rowwise import dense_rows_call, map_dense_rows
from .arithmetic import NORMS
from .classes import Injected, can_read, is_traced


class GeluTanh(Injected):
    """In transformers it is eight passes over memory."""

    def forward(self, input: Tensor) -> Any:
        if not (can_read(input) and input.dim() and self.runs_stock_code()):
            return self.plain_class.forward(self, input)
        return map_dense_rows(input, Function.GELU_TANH)


class RmsNorm(Injected):
    weight: nn.Parameter

    def forward(self, hidden_states: Tensor) -> Any:
        return self.call_on(hidden_states)()

    def call_on(self, x: Tensor) -> Callable[[], Any]:
        """Returns a function that norms `x`. If that is contiguous, it may be refilled first."""
        gain, kind = self.weight, NORMS[self.plain_class.__name__]
        is_fit = can_read(x, gain) and (x.dtype, x.shape[-1:]) == (gain.dtype, gain.shape)
        if not (is_fit and gain.is_contiguous() and self.runs_stock_code()):
            return lambda: self.plain_class.forward(self, x)
        eps = getattr(self, kind.eps)
        return dense_rows_call(x.contiguous(), Function.RMS_NORM, gain, eps, kind.gain_offset)


class PositionError(ValueError, IndexError):
    """The plain model raises an IndexError on a CPU, and its callers may catch that."""


class Positions(Injected):
    """A table of positions. On a GPU, a lookup past its end would leave CUDA unusable."""

    weight: nn.Parameter

    def forward(self, input: Tensor) -> Any:
        can_look = not is_traced() and not input.is_meta and input.numel() > 0
        if can_look and not (input.is_cuda and torch.cuda.is_current_stream_capturing()):
            last, limit = int(input if input.numel() == 1 else input.max()), self.weight.shape[0]
            if last >= limit:
                raise PositionError(
                    f"The sequence has reached {last + 1} tokens, but this model has only {limit} "
                    "positions (n_positions). Shorten the prompt, or lower max_new_tokens."
                )
        return self.plain_class.forward(self, input)
