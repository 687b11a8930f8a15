"""DeepSpeed's quantizer op: group-wise integer quantization, with a step (scale) for each group."""

from __future__ import annotations

import enum
import operator
from functools import partial

import torch
from torch import Tensor

from ..native import arguments, integers
from ..native.abi import ASYMMETRIC, UNSIGNED
from ..native.integers import Groups
from ..native.tensors import check_beside, check_dense, check_typed

_MAX_ROUNDED_BITS = 22


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = ASYMMETRIC


Symmetric, Asymmetric = QuantizationType


def _divide(what: str, total: int, name: str, count: int) -> int:
    if operator.index(count) < 1 or total < 1 or total % count:
        raise ValueError(f"{name} is {count}, but must divide {what}, which is {total}.")
    return total // count


def _codes_per_byte(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"num_bits is {bits}, but must be 4 or 8.")
    return 8 // bits


def _shrunk(tensor: Tensor, name: str, factor: int) -> tuple[int, ...]:
    *outer, last = tensor.shape or (1,)
    return *outer, _divide("the last dimension", last, name, factor)


def quantize(values: Tensor, groups: int, bits: int, kind: int) -> list[Tensor]:
    """Returns the int8 codes, and each group's step and, if asymmetric, its midpoint."""
    check_dense("the input", values)
    kind, size = QuantizationType(kind), _divide("the size", values.numel(), "groups", groups)
    shape = _shrunk(values, "the number of codes in a byte", _codes_per_byte(bits))
    codes = values.new_empty(shape, dtype=torch.int8)
    parameters = values.new_empty((groups, 1 + kind), dtype=torch.float32)
    out = Groups(codes, parameters, groups, size, bits, kind)
    integers.quantize(values.contiguous(), out, arguments.seed(False))
    return [codes, parameters]


def _dequantize(
    codes: Tensor,
    parameters: Tensor,
    groups: int,
    bits: int,
    kind: int,
    *,
    dtype: torch.dtype,
    parts: int = 1,
    flags: int = 0,
) -> Tensor:
    check_typed("the quantized tensor", codes, torch.int8, torch.uint8)
    check_typed("the parameters", parameters, torch.float32)
    check_beside("the parameters", parameters, codes)
    kind, per_byte = QuantizationType(kind), _codes_per_byte(bits)
    size = _divide("the number of bytes", codes.numel(), "groups", groups) * per_byte
    if parameters.numel() != groups * (1 + kind):
        raise ValueError(
            f"The parameters have shape {tuple(parameters.shape)}, but {groups} {kind.name} "
            f"groups need {(groups, 1 + kind)}. Pass the settings that the codes were made with."
        )
    _divide("the number of groups", groups, "devices_per_node", parts)
    *outer, last = _shrunk(codes, "devices_per_node", parts)
    out = codes.new_empty((*outer, last * per_byte), dtype=dtype)
    given = Groups(codes.contiguous(), parameters.contiguous(), groups, size, bits, kind | flags)
    integers.dequantize(given, parts, out)
    return out


dequantize = partial(_dequantize, dtype=torch.float16)
dequantize_fp32 = partial(_dequantize, dtype=torch.float32)


def _dequantize_unsigned(
    bits: int, codes: Tensor, scales: Tensor, minimums: Tensor, groups: int, group_size: int
) -> Tensor:
    """Dequantizes unsigned codes to float16, as code / scale + minimum."""
    check_typed("the quantized tensor", codes, torch.int8, torch.uint8)
    for name, each in (("scales", scales), ("minimums", minimums)):
        check_beside(name, each, codes)
    sizes = codes.numel() * 8 // bits, scales.numel(), minimums.numel()
    if sizes != (groups * group_size, groups, groups):
        raise ValueError(
            f"{groups} groups of {group_size} need {groups * group_size} codes and {groups} scales "
            f"and minimums, but there are {sizes[0]}, {sizes[1]} and {sizes[2]}."
        )
    parameters = torch.stack([1 / scales.float().flatten(), minimums.float().flatten()], 1)
    out = dequantize(codes, parameters, groups, bits, Asymmetric, flags=UNSIGNED)
    return out.view(groups, group_size)


dequantize_int4_to_half_experimental = partial(_dequantize_unsigned, 4)
dequantize_int8_to_half_experimental = partial(_dequantize_unsigned, 8)


def _round(kind: int, is_stochastic: bool, values: Tensor, groups: int, bits: int) -> Tensor:
    """Fake-quantizes `values` in place: rounds them to `bits` bits, and keeps their dtype.

    As in DeepSpeed, autograd is not told, so gradients pass straight through.
    """
    check_dense("the input", values)
    size = _divide("the size", values.numel(), "groups", groups)
    if not 1 <= operator.index(bits) <= _MAX_ROUNDED_BITS:
        raise ValueError(f"bits is {bits}, but must be between 1 and {_MAX_ROUNDED_BITS}.")
    with arguments.writing(values, 1) as dense:
        if dense.data_ptr() != values.data_ptr():
            dense.copy_(values.data)
        grid = Groups(None, None, groups, size, bits, kind)
        integers.quantize(dense, grid, arguments.seed(is_stochastic))
    return values


ds_quantize_fp32 = ds_quantize_fp16 = partial(_round, Symmetric, False)
ds_sr_quantize_fp32 = ds_sr_quantize_fp16 = partial(_round, Symmetric, True)
ds_quantize_asym_fp32 = ds_quantize_asym_fp16 = partial(_round, Asymmetric, False)
ds_sr_quantize_asym_fp32 = ds_sr_quantize_asym_fp16 = partial(_round, Asymmetric, True)


def _swizzled(tensor: Tensor, groups: int, pipeline_size: int, nodes: int, devices: int) -> Tensor:
    """Flattens a tensor, and reorders its groups from [node, device, stage] to the reverse."""
    counts = {"nodes": nodes, "devices_per_node": devices, "pipeline_size": pipeline_size}
    for name, count in counts.items():
        groups = _divide("the number of groups left", groups, name, count)
    return tensor.reshape(nodes, devices, pipeline_size, -1).permute(2, 1, 0, 3).flatten()


def swizzle_quant(
    values: Tensor, groups: int, bits: int, kind: int, pipeline_size: int, nodes: int, devices: int
) -> list[Tensor]:
    check_dense("the input", values)
    codes, parameters = (
        _swizzled(each, groups, pipeline_size, nodes, devices)
        for each in quantize(values.flatten(), groups, bits, kind)
    )
    return [codes, parameters.view(groups, -1)]


def quantized_reduction(
    codes: Tensor,
    parameters: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: int,
    devices: int,
) -> list[Tensor]:
    """Dequantizes one equal part for each device, sums the parts, and quantizes the sum."""
    total = dequantize_fp32(codes, parameters, in_groups, bits, kind, parts=devices)
    return quantize(total, out_groups, bits, kind)


def _quantize_with_feedback(
    values: Tensor, error: Tensor, beta: float, groups: int, bits: int, kind: int
) -> list[Tensor]:
    """Quantizes values + error, then updates `error` as a moving average of what was lost."""
    check_beside("error_feedback", error, values)
    if error.numel() != values.numel():
        raise ValueError(f"error_feedback has {error.numel()} values, not {values.numel()}.")
    earlier = error.detach().float().reshape(values.shape)
    values = values.detach() + earlier
    codes, parameters = quantize(values, groups, bits, kind)
    lost = values - dequantize_fp32(codes, parameters, groups, bits, kind)
    error.data.copy_(lost.lerp_(earlier, beta).view(error.shape))
    return [codes, parameters]


def loco_swizzle_quant(
    values: Tensor,
    error: Tensor,
    beta: float,
    groups: int,
    bits: int,
    kind: int,
    pipeline_size: int,
    nodes: int,
    devices: int,
) -> list[Tensor]:
    """Swizzles and quantizes with error feedback (LoCo). `error` is kept in the swizzled order."""
    check_dense("the input", values)
    _divide("the size", values.numel(), "groups", groups)
    swizzled = _swizzled(values, groups, pipeline_size, nodes, devices)
    return _quantize_with_feedback(swizzled, error, beta, groups, bits, kind)


def loco_quantized_reduction(
    codes: Tensor,
    parameters: Tensor,
    error: Tensor,
    beta: float,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: int,
    devices: int,
) -> list[Tensor]:
    total = dequantize_fp32(codes, parameters, in_groups, bits, kind, parts=devices)
    return _quantize_with_feedback(total, error, beta, out_groups, bits, kind)
