"""The small modules: they serve long prompts, the output head, and layers that cannot be fused."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..native import arguments, matmul
from ..native.abi import Function
from ..native.matmul import Matrix
from ..native.rowwise import map_dense_rows
from .classes import Injected, autocast_dtype, can_read, is_traced

HALVES = (torch.float16, torch.bfloat16)


def _is_native(x: Tensor, matrix: Matrix) -> bool:
    return can_read(x, *matrix) and matrix.is_packable() and matrix.weight.dtype in arguments.CODES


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

    def _is_narrow(self) -> bool:
        """Whether it is a float32 module whose weights came in 16 bits, and were left so."""
        return (
            self.weight.dtype in HALVES
            and self.bias is not None
            and self.bias.dtype == torch.float32
        )

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        given = getattr(state_dict.get(f"{prefix}weight"), "dtype", self.weight.dtype)
        if "scale" in self._parameters and given != torch.int8:
            raise TypeError(
                f"{prefix}weight is int8 here, but {given} in the state dict. Load those weights "
                "before init_inference(), which quantizes them."
            )
        if self._is_narrow() and given != self.weight.dtype:
            self.weight.data = self.weight.data.float()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def plain_state(self) -> dict[str, Any]:
        state = super().plain_state()
        if "scale" in self._parameters or self._is_narrow():
            weight = self._by_outputs(self._widened()).detach()
            state["_parameters"] = {"weight": nn.Parameter(weight, False), "bias": self.bias}
        return state

    def _widened(self) -> Tensor:
        weight, _, scales = self.matrix()
        return weight.float() if scales is None else weight * scales[:, None]

    def forward(self, input: Tensor) -> Any:
        weight = self._parameters.get("weight")
        # A long prompt comes here seven times a layer, so the usual case is decided first.
        is_usual = weight is not None and input.dtype == weight.dtype == torch.float32
        if is_usual and (is_traced() or input.shape[:-1].numel() > max(matmul.FEW_ROWS.values())):
            return self.plain_class.forward(self, input)
        return self._matmul(input)

    def _matmul(self, input: Tensor) -> Any:
        is_narrow = self._is_narrow()
        if is_narrow and self.weight.requires_grad:  # 16 bits would round its updates away.
            self.weight.data = self.weight.data.float()
        weight, _, scales = matrix = self.matrix()
        if (
            can_read(input)
            and weight.device == input.device
            and input.shape[-1:] == weight.shape[1:]
        ):
            own_dtype = torch.float32 if is_narrow else (weight if scales is None else scales).dtype
            cast = autocast_dtype(input.device)
            dtype, rows = cast or own_dtype, input.shape[:-1].numel()
            is_ours = (cast or input.dtype == own_dtype) and matmul.is_ours(rows, dtype, weight)
            if is_ours and _is_native(input, matrix):
                return matmul.linear(input, matrix, dtype)
        if scales is None and not is_narrow:
            return self.plain_class.forward(self, input)
        is_native = scales is not None and _is_native(input, matrix)
        weight = matrix.dequantized(self.scale.dtype) if is_native else self._widened()
        return nn.functional.linear(input, weight, self.bias)


class GeluTanh(Injected):
    """In transformers it is eight passes over memory."""

    def forward(self, input: Tensor) -> Any:
        if not can_read(input) or not input.dim():
            return self.plain_class.forward(self, input)
        return map_dense_rows(input, Function.GELU_TANH)


class RmsNorm(Injected):
    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Any:
        if not can_read(hidden_states, self.weight) or hidden_states.dtype != self.weight.dtype:
            return self.plain_class.forward(self, hidden_states)
        if hidden_states.shape[-1:] != self.weight.shape or not self.weight.is_contiguous():
            return self.plain_class.forward(self, hidden_states)
        return map_dense_rows(hidden_states, Function.RMS_NORM, self.weight, self.variance_epsilon)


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
