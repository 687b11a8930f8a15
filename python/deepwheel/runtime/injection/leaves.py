"""The small modules: they serve long prompts, the output head, and layers that cannot be fused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..native import packing, product
from ..native.product import Matrix
from ..native.rowwise import Function, Term, map_rows
from .classes import Injected, autocast_dtype, can_read, is_traced


class Projection(Injected):
    """An nn.Linear, or transformers' Conv1D, whose weight has the shape [inputs, outputs]."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def _by_outputs(self, weight: Tensor) -> Tensor:
        return weight if isinstance(self, nn.Linear) else weight.t()

    def matrix(self) -> Matrix:
        return Matrix(self._by_outputs(self.weight), self.bias, self._parameters.get("scale"))

    def arrange(self) -> None:
        """Puts each output's weights side by side in memory. Shape and values stay the same."""
        self.weight.data = self._by_outputs(self._by_outputs(self.weight.data).contiguous())

    def quantize(self) -> None:
        if self.weight.dtype == torch.int8:
            return
        weight = self._by_outputs(self.weight.data)
        peaks = weight.abs().amax(1).float()
        scale = (peaks / 127).clamp(min=2.0**-24).to(weight.dtype)
        codes = (weight.float() / scale.float()[:, None]).round().clamp(-127, 127).to(torch.int8)
        self.weight = nn.Parameter(self._by_outputs(codes), requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)

    def plain_state(self) -> dict[str, Any]:
        state = super().plain_state()
        if "scale" in self._parameters:
            weight = self._by_outputs(self._dequantized()).detach()
            state["_parameters"] = {"weight": nn.Parameter(weight, False), "bias": self.bias}
        return state

    def _dequantized(self) -> Tensor:
        return self._by_outputs(self.weight) * self.scale[:, None]

    def forward(self, input: Tensor) -> Any:
        weight, _, scales = matrix = self.matrix()
        is_native = can_read(input, *matrix) and matrix.is_packable()
        if is_native and input.shape[-1:] == weight.shape[1:] and weight.dtype in packing.CODES:
            own_dtype = weight.dtype if scales is None else scales.dtype
            cast = autocast_dtype(input.device)
            dtype, rows = cast or own_dtype, input.numel() // weight.shape[1]
            if (cast or input.dtype == own_dtype) and product.is_ours(rows, dtype, input.device):
                return product.multiply(input, matrix, dtype)
        if scales is None:
            return self.plain_class.forward(self, input)
        weight = matrix.dequantized(scales.dtype) if is_native else self._dequantized()
        return nn.functional.linear(input, weight, self.bias)


class GeluTanh(Injected):
    """In transformers it is eight passes over memory."""

    def forward(self, input: Tensor) -> Any:
        if not can_read(input):
            return self.plain_class.forward(self, input)
        return map_rows([Term("input", input)], Function.GELU_TANH)


class RmsNorm(Injected):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Any:
        if not can_read(hidden_states, self.weight) or hidden_states.dtype != self.weight.dtype:
            return self.plain_class.forward(self, hidden_states)
        return map_rows(
            [Term("hidden_states", hidden_states)],
            Function.RMS_NORM,
            gain=[Term("the norm's weight", self.weight)],
            eps=self.variance_epsilon,
        )


class PositionError(ValueError, IndexError):
    """The plain model raises an IndexError on a CPU, and its callers may catch that."""


class Positions(Injected):
    """A table of positions. On a GPU, a lookup past its end would leave CUDA unusable."""

    weight: nn.Parameter

    def forward(self, input: Tensor) -> Any:
        can_look = not is_traced() and not input.is_meta and input.numel() > 0
        if can_look and not (input.is_cuda and torch.cuda.is_current_stream_capturing()):
            last, limit = int(input.max()), self.weight.shape[0]
            if last >= limit:
                raise PositionError(
                    f"The sequence has reached {last + 1} tokens, but this model has only {limit} "
                    "positions (n_positions). Shorten the prompt, or lower max_new_tokens."
                )
        return self.plain_class.forward(self, input)
