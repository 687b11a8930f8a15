"""Fixes to FP_Quantize and matmul_fp8."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...native.minifloats import Format, Packed
from ...native.tensors import check_dense, check_typed
from ...quantized import codec
from ...quantized.matmul import PackedMatrix, matmul
from ..patching import Function, replace, wrap
from . import OP, where_ours


def drop_zero(module: ModuleType) -> None:
    """Selects the minifloat format of older releases, in which no code means zero.

    They treat the lowest exponent like any other.
    """
    codec.minifloats_have_zero = False


def format_of(quantizer: Any, bits: int, mantissa_bits: int) -> Format:
    """Returns the format of the data that this quantizer last quantized or was loaded with."""
    has_zero = getattr(quantizer, "has_zero", None)
    return codec.format_for(bits, mantissa_bits, quantizer.group_size, has_zero)


def _packed(data: Tensor, format: Format, scale: Tensor | None) -> Packed:
    if scale is None:
        return codec.as_packed("the quantized tensor", data, format)
    return codec.joined(data, scale, format)


def _new_output(quantizer: Any, like: Tensor, count: int | None = None) -> Tensor:
    if quantizer.orig_dtype is None:
        raise ValueError(
            "This quantizer has quantized nothing, so it knows no shape or dtype to give back. "
            "Use the one that made the tensor, or pass fp_out."
        )
    shape = quantizer.orig_shape if count is None else (count, *quantizer.orig_shape[1:])
    return like.new_empty(shape, dtype=quantizer.orig_dtype)


def _quantize(
    quantizer: Any,
    input: Tensor,
    q_bits: int = 8,
    q_mantisa_bits: int = 3,
    stochastic_mode: bool = False,
    return_meta_tensor: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    format = codec.format_for(q_bits, q_mantisa_bits, quantizer.group_size, None)
    if return_meta_tensor and q_bits != 8:
        raise ValueError(f"return_meta_tensor needs q_bits=8, not {q_bits}.")
    data = codec.quantize(input, format, bool(stochastic_mode))
    quantizer.orig_dtype, quantizer.orig_shape = input.dtype, input.shape
    quantizer.num_groups, quantizer.has_zero = len(data), format.has_zero
    if not return_meta_tensor:
        return data
    quantizer.mantissa_bits = format.mantissa_bits  # matmul_fp8 has no argument for it.
    dense = torch.contiguous_format
    packed = Packed(data, format)
    quantizer.scale = packed.scales.clone(memory_format=dense)
    return packed.codes.clone(memory_format=dense).view(input.shape), quantizer.scale


def _dequantize(
    quantizer: Any,
    input_q: Tensor,
    fp_out: Tensor | None = None,
    q_bits: int = 8,
    q_mantisa_bits: int = 3,
    scale: Tensor | None = None,
) -> Tensor:
    packed = _packed(input_q, format_of(quantizer, q_bits, q_mantisa_bits), scale)
    return codec.dequantize(packed, _new_output(quantizer, input_q) if fp_out is None else fp_out)


def _selective_dequantize(
    quantizer: Any,
    input_q: Tensor,
    indexes: Tensor,
    fp_out: Tensor | None = None,
    q_bits: int = 8,
    q_mantisa_bits: int = 3,
    scale: Tensor | None = None,
) -> Tensor:
    packed = _packed(input_q, format_of(quantizer, q_bits, q_mantisa_bits), scale)
    if fp_out is None:
        fp_out = _new_output(quantizer, input_q, len(indexes))
        codec.check_size(packed, quantizer.orig_shape.numel())
    return codec.dequantize_rows(packed, indexes, fp_out)


@where_ours
def accept_any_tensor(module: Any) -> None:
    """Makes FP_Quantize take float32, float16 and bfloat16 on any device, and check sizes.

    Stock takes only bfloat16 on CUDA, trusts sizes, and keeps its last result alive.
    """

    @wrap(module.FP_Quantize, "__init__")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        module.fp_quant_module = ops.load(OP)  # Other accelerators have no builder for it.
        original(*args, **kwargs)

    replace(module.FP_Quantize, quantize=_quantize, dequantize=_dequantize)
    module.FP_Quantize.scale = module.FP_Quantize.num_groups = None  # as from 0.16.4
    module.FP_Quantize.selective_dequantize = _selective_dequantize  # 0.14.1 has none.


@where_ours
def move_only_tensors(module: ModuleType) -> None:
    """Makes FP_Quantize.to() move the tensors that it has, without casting them.

    Stock fails before the first quantize(), and casts the bytes of its scales.
    """

    def to(quantizer: Any, *args: Any, **kwargs: Any) -> None:
        device, _, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        for name in ("input_q", "scale"):
            if (tensor := getattr(quantizer, name, None)) is not None:
                setattr(quantizer, name, tensor.to(device, non_blocking=non_blocking))

    replace(module.FP_Quantize, to=to)


def _matmul_fp8(
    inp: Tensor, weight: Tensor, scale: Tensor, quantization_group_size: int, quantizer: Any = None
) -> Tensor:
    check_dense("the input", inp)
    check_typed("the weight", weight, torch.uint8)
    if weight.dim() != 2:
        raise ValueError(f"The weight has shape {tuple(weight.shape)}, but must be a matrix.")
    has_zero, mantissa_bits = (
        getattr(quantizer, "has_zero", None),
        getattr(quantizer, "mantissa_bits", 3),
    )
    format = codec.format_for(8, mantissa_bits, quantization_group_size, has_zero)
    matrix = PackedMatrix(codec.joined(weight, scale, format), *weight.shape)
    return matmul(inp, lambda: matrix, is_transposed=True)


@where_ours
def multiply_natively(module: ModuleType) -> None:
    """Replaces matmul_fp8 with our quantized matmul.

    Stock picks triton where it cannot run, and its fallback misreads float32 scales.
    """
    if hasattr(module, "__path__"):  # Before 0.16.3 the package goes without, if triton is missing.
        vars(module)["matmul_fp8"] = _matmul_fp8
    else:
        replace(module, matmul_fp8=_matmul_fp8)
        vars(module)["matmul_fp8_fallback"] = _matmul_fp8  # from 0.16.3
