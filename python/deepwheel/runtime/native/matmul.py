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
from .rowwise import Term, map_rows

# The largest batch that counts as decoding
FEW_ROWS = {"cpu": 48, "cuda": 16}


class Matrix(NamedTuple):
    """A linear layer's weight and bias."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # of int8 weights, one for each output

    def is_packable(self) -> bool:
        vectors = [each for each in (self.bias, self.scales) if each is not None]
        fit = all(each.shape == self.weight.shape[:1] and each.is_contiguous() for each in vectors)
        return fit and self.weight.dim() == 2 and self.weight.is_contiguous()

    def packed(self) -> bytes:
        outputs, inputs = self.weight.shape
        return abi.MATRIX.pack(
            weights=arguments.values(self.weight),
            scales=arguments.values(self.scales),
            bias=arguments.values(self.bias),
            outputs=outputs,
            inputs=inputs,
        )

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        assert self.scales is not None
        out = torch.empty(self.weight.shape, dtype=dtype, device=self.weight.device)
        scales = Term("scales", self.scales[:, None])
        return map_rows([Term("weight", self.weight)], gain=[scales], out=out)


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
    if not cpu_multiplies(dtype):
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


def is_ours(rows: int, dtype: torch.dtype, weight: Tensor, is_transposed: bool = False) -> bool:
    """Whether our matmul is the faster one for so many rows of that type.

    A uint8 weight holds packed minifloats, and only such a weight may be transposed.
    """
    if weight.is_cpu and weight.dtype == torch.uint8:  # They are decoded again for every few rows.
        is_float32 = dtype == torch.float32 or not cpu_multiplies(dtype)
        return 0 < rows <= (32 if is_float32 and not is_transposed else 16)
    return 0 < rows <= most_rows(weight.is_cpu, dtype, weight.dtype)


def linear(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Returns F.linear(x, ...) by our kernel. The caller has checked shapes and is_packable()."""
    x = x.contiguous()
    out = torch.empty((*x.shape[:-1], matrix.weight.shape[0]), dtype=dtype, device=x.device)
    job = abi.MATMUL_JOB.pack(
        matrix=matrix.packed(),
        input=arguments.values(x),
        output=arguments.values(out),
        rows=x.numel() // x.shape[-1],
    )
    arguments.call("dw_matmul", job, x.device)
    return out
