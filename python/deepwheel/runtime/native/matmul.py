"""Matmuls with weights, and the choice between our kernel and torch's.

Ours is for decoding, for most prompts on a CPU, and for types in which torch has no fast kernel.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments, library
from .tensors import DTYPE_CODES

# The largest batch that counts as decoding
FEW_ROWS = {"cpu": 48, "cuda": 16}


FORMATS = {**DTYPE_CODES, torch.int8: abi.Dtype.INT8, torch.uint8: abi.INT4}

_NOT_MINIFLOATS = dict.fromkeys(
    ("code_stride", "scale_stride", "exponent_bits", "mantissa_bits", "has_zero"), 0
)


def in_whole_units(inputs: int) -> int:
    """Returns the columns of a row of int4 weights, with its padding."""
    return inputs + -inputs % abi.GROUP_UNIT


class Matrix(NamedTuple):
    """A linear layer's weight and bias. A uint8 weight holds two int4 codes in each byte."""

    weight: Tensor  # with a row for each output
    bias: Tensor | None = None
    scales: Tensor | None = None  # of integer weights: [outputs], or [outputs, groups]
    int4_inputs: int = 0  # which the padded rows do not show

    @property
    def inputs(self) -> int:
        return self.int4_inputs or self.weight.shape[1]

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.weight, self.bias, self.scales

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        columns = self.weight.shape[1] * (2 if self.int4_inputs else 1)
        is_grouped = self.scales is not None and self.scales.dim() == 2
        return columns // self.scales.shape[1] if is_grouped else columns  # type: ignore[union-attr]

    def is_packable(self) -> bool:
        """Whether the kernels know its types, and its tensors are dense and fit together."""
        weight, bias, scales, int4_inputs = self
        if weight.dim() != 2 or weight.dtype not in FORMATS or not weight.is_contiguous():
            return False
        outputs, width = weight.shape
        if bias is not None and (bias.shape != (outputs,) or not bias.is_contiguous()):
            return False
        if scales is None:
            return weight.is_floating_point()
        columns = in_whole_units(int4_inputs) if int4_inputs else width
        groups = scales.shape[1] if scales.dim() == 2 else 1
        return (
            weight.dtype == (torch.uint8 if int4_inputs else torch.int8)
            and columns == width * (2 if int4_inputs else 1)
            and scales.shape in ((outputs,), (outputs, groups))
            and scales.is_contiguous()
            and (groups == 1 or (groups > 1 and columns % (groups * abi.GROUP_UNIT) == 0))
        )

    def packed(self) -> bytes:
        weight = self.weight
        return abi.MATRIX.pack(
            weights=abi.VALUES.pack(data=weight.data_ptr(), type=FORMATS[weight.dtype]),
            scales=arguments.values(self.scales),
            bias=arguments.values(self.bias),
            outputs=weight.shape[0],
            inputs=self.inputs,
            group_size=self.group_size,
            **_NOT_MINIFLOATS,
        )

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Returns the weights as floats. The caller has checked is_packable()."""
        out = torch.empty((len(self.weight), self.inputs), dtype=dtype, device=self.weight.device)
        if out.numel():
            job = abi.EXPANSION.pack(matrix=self.packed(), output=arguments.values(out))
            arguments.call("dw_expand_matrix", job, out.device)
        return out


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the processor has matmul instructions for that type. If not, float32 is faster."""
    if (name := {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)) is None:
        return True
    has_kernels = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", bool)()
    # oneDNN also claims bfloat16 on the first AVX-512 processors, where it only emulates it.
    lacks_bf16 = not getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)()
    is_emulated = name == "bf16" and lacks_bf16 and torch.cpu._is_avx512_supported()
    return bool(has_kernels and not is_emulated)


def working_dtype(x: Tensor) -> torch.dtype:
    """Returns the type in which torch multiplies this tensor fastest."""
    return x.dtype if not x.is_cpu or cpu_multiplies(x.dtype) else torch.float32


def by_torch(a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """Returns scale * (a @ b) by torch, through float32 where the processor lacks their type."""
    if working_dtype(a) != a.dtype:
        return by_torch(a.float(), b.float(), scale).to(a.dtype)
    if scale == 1:
        return a @ b
    # Scaled inside the matmul, where float16 cannot overflow.
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    out.flatten(0, -3).baddbmm_(a.flatten(0, -3), b.flatten(0, -3), beta=0, alpha=scale)
    return out


@functools.cache
def most_rows(is_cpu: bool, dtype: torch.dtype, weight_type: torch.dtype) -> float:
    """Returns the most rows of that type for which our kernels are faster than torch's."""
    if not is_cpu:
        return FEW_ROWS["cuda"]
    if not cpu_multiplies(dtype) or not weight_type.is_floating_point:
        return math.inf
    # torch would first have to convert weights of another type, which is slow on a CPU.
    if dtype == torch.float32:
        return 1024 if weight_type == dtype else math.inf
    if weight_type != dtype:
        return 240
    # Of the instructions for 16 bits, we use only AVX-512's for bfloat16, and only in the matmul.
    is_alike = dtype == torch.bfloat16 and library.instruction_set() == "avx512"
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", lambda: True)()
    return 64 if is_alike and not has_amx else 24


def is_ours(rows: int, dtype: torch.dtype, weight: Tensor) -> bool:
    """Whether our matmul is the faster one for so many rows of that type."""
    return 0 < rows <= most_rows(weight.is_cpu, dtype, weight.dtype)


def multiply(
    x: Tensor, matrix: bytes, outputs: int, dtype: torch.dtype, is_transposed: bool = False
) -> Tensor:
    """Returns F.linear(x, ...) with a dw_matrix of any format, or x @ matrix if transposed."""
    *outer, inputs = x.shape
    x, device = x.contiguous(), x.device
    out = torch.empty((*outer, outputs), dtype=dtype, device=device)
    job = abi.MATMUL_JOB.pack(
        matrix=matrix,
        input=arguments.values(x),
        output=arguments.values(out),
        rows=x.numel() // inputs,
    )
    arguments.call("dw_transposed_matmul" if is_transposed else "dw_matmul", job, device)
    return out


def linear(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Returns F.linear(x, ...) by our kernel. The caller has checked shapes and is_packable()."""
    return multiply(x, matrix.packed(), matrix.weight.shape[0], dtype)
