"""The injected linear layer. It serves long prompts, the output head and layers that run plain."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..native import matmul, memory
from ..native.matmul import Matrix
from ..native.tensors import check_if_dense
from . import rounding
from .classes import Injected, autocast_dtype, can_read, is_traced
from .formats import QUANTIZED_KEYS, check_stored, format_of
from .rounding import Scheme

HALVES = (torch.float16, torch.bfloat16)
_NAMES = {torch.int8: "int8", torch.uint8: "int4"}


def _is_native(x: Tensor, matrix: Matrix) -> bool:
    return can_read(x, *matrix.tensors) and matrix.is_packable()


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def transpose_in_memory(weight: Tensor) -> None:
    with torch.inference_mode(False):
        rows = weight.data.t()
        if rows.is_cpu and not rows.is_contiguous():
            rows = memory.empty(rows.numel(), rows.dtype).view(rows.shape).copy_(rows)
        weight.data = rows.contiguous().t()


class Projection(Injected):
    """An nn.Linear, or transformers' Conv1D, whose weight has the shape [inputs, outputs].

    The kernels want each output's weights side by side, so a Conv1D's are transposed in memory.
    """

    weight: nn.Parameter
    bias: nn.Parameter | None
    is_shard = False  # of a matrix that tensor parallelism has split
    _deepwheel_lent: Callable[[], object] | None = None  # a weak reference to a state dict's tensor
    _deepwheel_inputs = 0  # once it has been quantized

    def by_outputs(self, weight: Tensor) -> Tensor:
        """Turns this layer's shape into [outputs, inputs], or back."""
        return weight if isinstance(self, nn.Linear) else weight.t()

    def matrix(self, own: Any = None) -> Matrix:
        """Returns its own weights, or those of a state dict, by their names."""
        own = own or self._parameters  # A module's attributes are slow to look up.
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        weight = own["weight"]
        int4_inputs = self._deepwheel_inputs if weight.dtype is torch.uint8 else 0
        return Matrix(self.by_outputs(weight), bias, own.get("scale"), int4_inputs)

    @property
    def is_quantized(self) -> bool:
        return "scale" in self._parameters

    @property
    def bits(self) -> int:
        """The bits of a quantized weight, or 0."""
        return 0 if not self.is_quantized else 4 if self.weight.dtype is torch.uint8 else 8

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
        if self.bits == 4:
            format = torch.tensor(format_of(self.matrix()), device=self.weight.device)
            destination[f"{prefix}weight_format"] = format

    def quantize(
        self, scheme: Scheme, dtype: torch.dtype = torch.float32, energies: Tensor | None = None
    ) -> None:
        """Rounds the weights, with scales of that type."""
        if not self.is_quantized:
            weight = self.by_outputs(self.weight.data)
            self.adopt(rounding.quantized(weight, scheme, energies=energies), dtype)

    def adopt(self, matrix: Matrix, dtype: torch.dtype) -> None:
        """Takes quantized weights in place of its own."""
        assert matrix.scales is not None
        self._deepwheel_inputs = matrix.inputs
        with torch.inference_mode(False):
            self.weight = frozen(self.by_outputs(matrix.weight))
            self.scale = frozen(matrix.scales.to(dtype))

    def dequantize(self) -> None:
        with torch.inference_mode(False):
            self.weight = self.plain_weight()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Drops the scales when it is given float weights, as by tie_weights()."""
        super().register_parameter(name, param)
        if name == "weight" and param is not None and param.is_floating_point():
            for key in QUANTIZED_KEYS if self._deepwheel_inputs else ():
                self._parameters.pop(key, None)

    def as_floats(self, own: Mapping[str, Any]) -> Tensor:
        """Returns this layer's weights, or copies of them, as the plain layer's values."""
        if "scale" in own:
            return self.by_outputs(rounding.as_floats(self.matrix(own)))
        weight: Tensor = own["weight"]
        return weight.float() if self.is_narrow else weight

    def tied_weight(self) -> nn.Parameter | None:
        """Returns the float weights of an embedding that these were rounded from."""
        return None

    def plain_weight(self) -> nn.Parameter:
        if (tied := self.tied_weight()) is not None:
            return tied
        floats = self.as_floats(self._parameters).detach().contiguous()
        return nn.Parameter(floats, self.weight.requires_grad)

    def _make_room_for(self, given: dict[str, Tensor], prefix: str) -> None:
        """Takes on the format of a state dict's quantized weights, or raises if they do not fit."""
        own = self.matrix()
        self._deepwheel_inputs = own.inputs
        check_stored(stored := self.matrix({**given, "bias": None}), own, given, prefix)
        assert stored.scales is not None
        like = own.weight if own.scales is None else own.scales
        if (own.weight.dtype, like.shape) != (stored.weight.dtype, stored.scales.shape):
            with torch.inference_mode(False):
                codes = like.new_zeros(stored.weight.shape, dtype=stored.weight.dtype)
                scales = like.new_zeros(stored.scales.shape)
                self.adopt(stored._replace(weight=codes, scales=scales), like.dtype)

    def _prepare_to_load(self, given: dict[str, Tensor], prefix: str) -> None:
        dtype, own = given["weight"].dtype, _NAMES.get(self.weight.dtype, self.weight.dtype)
        if self.is_quantized and dtype.is_floating_point:
            raise TypeError(
                f"{prefix}weight is {own} here, but {dtype} in the state dict. Load those weights "
                "before init_inference(), which quantizes them."
            )
        if self.is_quantized:
            self._make_room_for(given, prefix)
        elif not dtype.is_floating_point:
            raise TypeError(
                f"{prefix}weight is {_NAMES.get(dtype, dtype)} in the state dict, but {own} here. "
                "Load it into a model that init_inference() was given with dtype=torch.int8."
            )
        elif self.is_narrow and dtype != self.weight.dtype:
            self.weight.data = self.weight.data.float()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        found = {key: state_dict.get(prefix + key) for key in ("weight", *QUANTIZED_KEYS)}
        given = {key: each for key, each in found.items() if isinstance(each, Tensor)}
        if "weight" in given:
            self._prepare_to_load(given, prefix)
        if self.bits == 4:
            state_dict.pop(f"{prefix}weight_format", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def plain_state(self) -> dict[str, Any]:
        state = super().plain_state()
        own = self._parameters.get("weight")
        if own is not None and (self.is_quantized or self.is_narrow or not own.is_contiguous()):
            state["_parameters"] = {"weight": self.plain_weight(), "bias": self.bias}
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
        if is_native and input.shape[-1:] == (matrix.inputs,):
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
        matrix = self.matrix()
        if matrix.scales is not None:
            return nn.functional.linear(input, rounding.as_floats(matrix), self.bias)
        weight = self.as_floats(self._parameters)
        return nn.functional.linear(input, self.by_outputs(weight), self.bias)


def arrange(model: nn.Module) -> list[str]:
    """Lays out every matrix for the kernels. Returns the layers that a state dict holds back."""
    named = model.named_modules()
    return [name for name, each in named if isinstance(each, Projection) and not each.arrange()]
