"""DeepSpeed's fp_quantizer op.

Quantizing and dequantizing write into `out`. The floats may be float32, float16 or bfloat16.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..native.minifloats import SCALE_BYTES, Packed
from ..native.tensors import check_typed
from ..quantized import codec


def _packed(data: Tensor, group_size: int, mantissa_bits: int, exponent_bits: int) -> Packed:
    format = codec.format_for(1 + exponent_bits + mantissa_bits, mantissa_bits, group_size, None)
    return codec.as_packed("the quantized tensor", data, format)


def quantize(
    out: Tensor, values: Tensor, group_size: int, stochastic: bool, bits: int, mantissa_bits: int
) -> Tensor:
    format = codec.format_for(bits, mantissa_bits, group_size, None)
    return codec.quantize(values, format, bool(stochastic), out)


def dequantize(
    out: Tensor, data: Tensor, group_size: int, mantissa_bits: int, exponent_bits: int
) -> None:
    codec.dequantize(_packed(data, group_size, mantissa_bits, exponent_bits), out)


def selective_dequantize(
    out: Tensor,
    data: Tensor,
    indexes: Tensor,
    group_size: int,
    mantissa_bits: int,
    exponent_bits: int,
) -> None:
    codec.dequantize_rows(_packed(data, group_size, mantissa_bits, exponent_bits), indexes, out)


def get_scales(scales: Tensor | None, groups: int) -> Tensor:
    """Returns the scales' bytes, viewed as a float32 column."""
    if scales is None:
        raise ValueError("There are no scales yet. Call quantize(return_meta_tensor=True) first.")
    check_typed("scales", scales, torch.uint8, torch.float32)
    if scales.numel() * scales.element_size() != groups * SCALE_BYTES:
        raise ValueError(
            f"The scales have shape {tuple(scales.shape)}, but there are {groups} groups. Pass "
            "those that the latest quantize(return_meta_tensor=True) gave."
        )
    return scales.reshape(-1).view(torch.float32).view(groups, 1)
