"""Quantizes floats to packed minifloats and back, with argument checks.

It uses the native library on the devices that it supports, and plain torch on the others.
"""

from __future__ import annotations

import functools
import operator

import torch
from torch import Tensor

from ..native import arguments, executor, minifloats
from ..native.minifloats import MAX_GROUP_SIZE, QUAD, SCALE_BYTES, Format, Packed
from ..native.tensors import DeviceError, check_beside, check_dense, check_index_range, check_typed
from . import portable

# The mantissa bits for each code width. DeepSpeed lets the caller choose only for 8-bit codes.
_MANTISSA_BITS = {4: 1, 6: 2, 12: 7}

# The hook clears this in the DeepSpeed releases whose lowest exponent is one like any other.
minifloats_have_zero = True


def format_for(bits: int, mantissa_bits: int, group_size: int, has_zero: bool | None) -> Format:
    """Returns the validated format. If `has_zero` is None, it follows this DeepSpeed release."""
    has_zero = minifloats_have_zero if has_zero is None else has_zero
    return _checked_format(bits, mantissa_bits, group_size, has_zero)


@functools.lru_cache(typed=True)
def _checked_format(bits: int, mantissa_bits: int, group_size: int, has_zero: bool) -> Format:
    bits, mantissa_bits, group_size = map(operator.index, (bits, mantissa_bits, group_size))
    if bits not in (4, 6, 8, 12):
        raise ValueError(f"q_bits is {bits}, but must be 4, 6, 8 or 12.")
    if bits == 8 and mantissa_bits not in (2, 3):
        raise ValueError(f"8-bit codes have 2 or 3 mantissa bits, not {mantissa_bits}.")
    if not 0 < group_size <= MAX_GROUP_SIZE or group_size % 8:
        raise ValueError(
            f"group_size is {group_size}, but must be positive, divisible by 8 and at most 2^30."
        )
    mantissa_bits = _MANTISSA_BITS.get(bits, mantissa_bits)
    return Format(bits - 1 - mantissa_bits, mantissa_bits, has_zero, group_size)


def shape_for(size: int, format: Format) -> tuple[int, int]:
    """Returns the shape of the bytes that hold `size` values, with the last group padded."""
    return -(-size // format.group_size), format.code_bytes + SCALE_BYTES


def whole_groups(size: int, format: Format) -> tuple[int, int]:
    """Returns shape_for(size), but raises unless the values fill whole groups."""
    if size % format.group_size:
        raise ValueError(
            f"The tensor has {size} values, which must be divisible by group_size "
            f"{format.group_size}. Pad it, or choose another group_size."
        )
    return shape_for(size, format)


def as_packed(name: str, data: Tensor, format: Format, size: int | None = None) -> Packed:
    """Checks and wraps `data`, which is in DeepSpeed's layout: each group's codes, then its scale.

    If `size` is given, `data` must hold that many values.
    """
    check_typed(name, data, torch.uint8)
    width = format.code_bytes + SCALE_BYTES
    groups = data.numel() // width if size is None else shape_for(size, format)[0]
    if data.shape == (groups, width):
        return Packed(arguments.aligned(data, SCALE_BYTES), format)
    if data.numel() != groups * width or (data.dim() == 2 and data.shape[1] % width):
        wanted = "each group takes" if size is None else f"{size} values take {groups} rows of"
        raise ValueError(
            f"{name} has shape {tuple(data.shape)}, but with {format.bits} bits and group_size "
            f"{format.group_size}, {wanted} {width} bytes. It is damaged, or was quantized with "
            "other settings or from another shape."
        )
    return Packed(arguments.aligned(data, SCALE_BYTES).view(groups, width), format)


def joined(codes: Tensor, scales: Tensor, format: Format) -> Packed:
    """Checks and wraps codes and scales that are stored apart. Scales are float32, or its bytes."""
    check_typed("the quantized tensor", codes, torch.uint8)
    check_typed("scale", scales, torch.uint8, torch.float32)
    if scales.device != codes.device:
        raise DeviceError(
            f"scale is on {scales.device}, but the codes are on {codes.device}. "
            "Move them to one device."
        )
    groups, rest = divmod(codes.numel(), format.code_bytes)
    if rest or scales.numel() * scales.element_size() != groups * SCALE_BYTES:
        raise ValueError(
            f"Codes of shape {tuple(codes.shape)} and {scales.dtype} scales of shape "
            f"{tuple(scales.shape)} do not make groups of {format.group_size} with one float32 "
            "each. Pass the two as quantize(return_meta_tensor=True) gave them."
        )
    codes, scales = (arguments.aligned(each, SCALE_BYTES).view(-1) for each in (codes, scales))
    scales = scales.view(torch.uint8).view(groups, SCALE_BYTES)
    return Packed(codes.view(groups, format.code_bytes), format, scales)


def quantize(
    values: Tensor, format: Format, is_stochastic: bool = False, out: Tensor | None = None
) -> Tensor:
    check_dense("the input", values)
    shape = whole_groups(values.numel(), format)
    if out is None:
        out = torch.empty(shape, dtype=torch.uint8, device=values.device)
    else:
        as_packed("the output", out, format, values.numel())
        check_beside("the output", out, values, torch.uint8)
    if values.numel():
        back_end = minifloats if executor.is_supported(values.device) else portable
        with arguments.writing(out, SCALE_BYTES, values) as dense:
            packed = Packed(dense.view(shape), format)
            back_end.pack(in_quads(values.detach()), packed, arguments.seed(is_stochastic))
    return out


def in_quads(values: Tensor) -> Tensor:
    """Returns the values contiguous and aligned to four elements, as the kernels need."""
    return arguments.aligned(values, QUAD * values.element_size())


def check_size(packed: Packed, size: int) -> None:
    if size != packed.size:
        raise ValueError(
            f"The quantized tensor holds {packed.size} values, but {size} are expected. Use the "
            "quantizer and the settings that made it, or pass a fitting fp_out."
        )


def dequantize(packed: Packed, out: Tensor) -> Tensor:
    check_beside("the output", out, packed.data)
    check_size(packed, out.numel())
    if packed.size:
        back_end = minifloats if executor.is_supported(out.device) else portable
        with arguments.writing(out, QUAD * out.element_size(), packed.data) as dense:
            back_end.unpack(packed, dense)
    return out


def dequantized(packed: Packed, dtype: torch.dtype) -> Tensor:
    """Returns the dequantized values as a new flat tensor, including any padding."""
    return dequantize(packed, torch.empty(packed.size, dtype=dtype, device=packed.data.device))


def dequantize_rows(packed: Packed, indexes: Tensor, out: Tensor) -> Tensor:
    """Dequantizes the rows that `indexes` selects into `out`, which has one row for each index."""
    check_beside("the output", out, packed.data)
    check_typed("indexes", indexes, torch.int32, torch.int64)
    if indexes.dim() != 1 or out.shape[:1] != indexes.shape:
        raise ValueError(
            f"indexes has shape {tuple(indexes.shape)}, but must list one index for each slice "
            f"of the output, whose shape is {tuple(out.shape)}."
        )
    if not out.numel():
        return out
    width = out.numel() // len(out)
    if packed.size % width:
        raise ValueError(
            f"The output's slices have {width} values, which does not divide the {packed.size} "
            "of the quantized tensor. Use the quantizer that made it, or pass a fitting fp_out."
        )
    # CUDA graph capture skips this check. The kernel then gives NaN for an index out of range.
    check_index_range("indexes", indexes, packed.size // width)
    indexes = indexes.to(out.device, torch.int64).contiguous()
    with arguments.writing(out, QUAD * out.element_size(), packed.data) as dense:
        if width % QUAD == 0 and executor.is_supported(out.device):
            minifloats.unpack_rows(packed, indexes, dense.view(-1, width))
        else:
            dense.view(-1, width).copy_(dequantized(packed, out.dtype).view(-1, width)[indexes])
    return out
