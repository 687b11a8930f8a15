"""Products with weights. A few rows are bound by memory, and ours; many go to torch."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments
from .rowwise import Term, map_rows

# Up to so many rows, our product is the faster one.
FEW_ROWS = {"cpu": 48, "cuda": 16}


class Matrix(NamedTuple):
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
    """Without the processor's help, torch's half-precision product is many times slower."""
    name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
    ask = getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported", lambda: False)
    return name is None or bool(ask())


def by_torch(a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
    """scale * (a @ b), through float32 where the processor lacks their type."""
    if a.is_cpu and not cpu_multiplies(a.dtype):
        return by_torch(a.float(), b.float(), scale).to(a.dtype)
    if scale == 1:
        return a @ b
    # Scaled inside the product, where float16 cannot overflow.
    out = a.new_empty((*a.shape[:-1], b.shape[-1]))
    out.flatten(0, -3).baddbmm_(a.flatten(0, -3), b.flatten(0, -3), beta=0, alpha=scale)
    return out


def is_ours(rows: int, dtype: torch.dtype, weight: Tensor) -> bool:
    """For a product in that type."""
    limit = FEW_ROWS[weight.device.type]
    if weight.is_cpu and not cpu_multiplies(dtype):
        return rows > 0
    # Torch would have to convert the weights first, which is dear on a CPU.
    return 0 < rows <= limit * (5 if weight.is_cpu and weight.dtype != dtype else 1)


def linear(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """The caller has checked that the two fit, and that the matrix is packable."""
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
