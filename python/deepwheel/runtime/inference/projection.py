"""The injected linear layer. It serves long prompts, the output head and layers that run plain."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..native import matmul
from ..native.matmul import Matrix
from ..native.tensors import check_if_dense
from .classes import Injected, autocast_dtype, can_read, is_traced

HALVES = (torch.float16, torch.bfloat16)


def _is_native(x: Tensor, matrix: Matrix) -> bool:
    return can_read(x, *matrix.tensors) and matrix.is_packable()


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def transpose_in_memory(weight: Tensor) -> None:
    with torch.inference_mode(False):
        weight.data = weight.data.t().contiguous().t()


class Projection(Injected):
    """An nn.Linear, or transformers' Conv1D, whose weight has the shape [inputs, outputs].

    The kernels want each output's weights side by side, so a Conv1D's are transposed in memory.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    is_shard = False  # of a matrix that tensor parallelism has split
    _deepwheel_lent: Callable[[], object] | None = None  # a weak reference to a state dict's tensor

    def by_outputs(self, weight: Tensor) -> Tensor:
        """Turns this layer's shape into [outputs, inputs], or back."""
        return weight if isinstance(self, nn.Linear) else weight.t()

    def matrix(self) -> Matrix:
        own: Any = self._parameters  # A module's attributes are slow to look up.
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        return Matrix(self.by_outputs(own["weight"]), bias, own.get("scale"))

    @property
    def is_int8(self) -> bool:
        return "scale" in self._parameters

    @property
    def is_narrow(self) -> bool:
        """Whether it is a float32 module whose weights came in 16 bits, and were left so."""
        is_half = getattr(self._parameters.get("weight"), "dtype", None) in HALVES
        return is_half and getattr(self.bias, "dtype", None) == torch.float32

    def arrange(self) -> bool:
        """Lays the weights out for the kernels. Returns False if a state dict still shares them.

        Weights that learn stay as they are, since an optimizer may share their memory.
        """
        weight = None if isinstance(self, nn.Linear) else self._parameters.get("weight")
        if weight is None or weight.requires_grad or weight.stride(0) == 1:
            return True
        if self._deepwheel_lent and self._deepwheel_lent() is not None:
            return False
        check_if_dense("A weight of an injected layer", [weight])
        transpose_in_memory(weight)
        return True

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Goes back to the plain layout, which safetensors needs. A copy would lose any writes."""
        weight = None if isinstance(self, nn.Linear) else self._parameters.get("weight")
        if weight is not None:
            with torch.inference_mode(False):
                weight.data = weight.data.contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if weight is not None and not keep_vars:
            self._deepwheel_lent = weakref.ref(destination[f"{prefix}weight"])

    def quantize(self) -> None:
        """Rounds the weights to int8, with a scale of their own type for each output."""
        if self.is_int8:
            return
        weight = self.by_outputs(self.weight.data)
        peaks = weight.abs().amax(1).float()
        scale = (peaks / 127).clamp(min=2.0**-24).to(weight.dtype)
        codes = (weight.float() / scale.float()[:, None]).round().clamp(-127, 127).to(torch.int8)
        self.weight, self.scale = _frozen(self.by_outputs(codes.contiguous())), _frozen(scale)

    def dequantize(self) -> None:
        self.weight = _frozen(self.plain_weight())
        del self.scale

    def as_floats(self, weight: Tensor, scale: Tensor | None) -> Tensor:
        """Returns this layer's weight and scale, or copies of them, as the plain layer's values."""
        if scale is not None:
            return self.by_outputs(self.by_outputs(weight) * scale[:, None])
        return weight.float() if self.is_narrow else weight

    def plain_weight(self) -> Tensor:
        return self.as_floats(self.weight, self._parameters.get("scale")).detach().contiguous()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        given = getattr(state_dict.get(f"{prefix}weight"), "dtype", self.weight.dtype)
        if self.is_int8 and given != torch.int8:
            raise TypeError(
                f"{prefix}weight is int8 here, but {given} in the state dict. Load those weights "
                "before init_inference(), which quantizes them."
            )
        if given == torch.int8 and not self.is_int8:
            raise TypeError(
                f"{prefix}weight is int8 in the state dict, but {self.weight.dtype} here. Load it "
                "into a model that init_inference() was given with dtype=torch.int8."
            )
        if self.is_narrow and given != self.weight.dtype:
            self.weight.data = self.weight.data.float()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def plain_state(self) -> dict[str, Any]:
        state = super().plain_state()
        own = self._parameters.get("weight")
        if own is not None and (self.is_int8 or self.is_narrow or not own.is_contiguous()):
            weight = nn.Parameter(self.plain_weight(), own.requires_grad)
            state["_parameters"] = {"weight": weight, "bias": self.bias}
        return state

    def forward(self, input: Tensor) -> Any:
        weight = self._parameters.get("weight")  # If there is none, a hook computes it.
        dtype = input.dtype
        is_usual = weight is None or dtype is weight.dtype
        if is_traced():
            return self.plain_class.forward(self, input) if is_usual else self._by_torch(input)
        is_long = input.shape[:-1].numel() > matmul.most_rows(input.is_cpu, dtype, dtype)
        if weight is None or (is_usual and is_long and isinstance(self, nn.Linear)):
            return self.plain_class.forward(self, input)
        if not self.runs_stock_code():
            return self.plain_class.forward(self if is_usual else self.plain_twin(), input)
        return self._by_torch(input) if is_usual and is_long else self._matmul(input)

    def _matmul(self, input: Tensor) -> Any:
        is_narrow = self.is_narrow
        if is_narrow and self.weight.requires_grad:  # 16 bits would round its updates away.
            self.weight.data = self.weight.data.float()
        weight, _, scales, _ = matrix = self.matrix()
        is_native = _is_native(input, matrix)
        if is_native and input.shape[-1:] == weight.shape[1:]:
            own_dtype = torch.float32 if is_narrow else (weight if scales is None else scales).dtype
            cast = autocast_dtype(input.device)
            dtype, rows = cast or own_dtype, input.shape[:-1].numel()
            is_ours = (cast or input.dtype == own_dtype) and matmul.is_ours(rows, dtype, weight)
            if is_ours:
                return matmul.linear(input, matrix, dtype)
        if is_native and scales is not None:
            return nn.functional.linear(input, matrix.dequantized(scales.dtype), self.bias)
        return self._by_torch(input)

    def _by_torch(self, input: Tensor) -> Tensor:
        weight = self.as_floats(self.weight, self._parameters.get("scale"))
        return nn.functional.linear(input, self.by_outputs(weight), self.bias)


def arrange(model: nn.Module) -> list[str]:
    """Lays out every matrix for the kernels. Returns the layers that a state dict holds back."""
    named = model.named_modules()
    return [name for name, each in named if isinstance(each, Projection) and not each.arrange()]
