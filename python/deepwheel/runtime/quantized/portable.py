"""Minifloat quantization in plain torch, for devices that the library does not run on.

It gives the same bytes as the library. It needs no float64, which MPS lacks.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..native.minifloats import Format, Packed

_VALUES_AT_ONCE = 1 << 22  # bounds the temporaries
_WORD = 0xFFFFFFFF


def _pieces(packed: Packed, values: Tensor) -> Iterator[tuple[int, Packed, Tensor]]:
    step = max(1, _VALUES_AT_ONCE // packed.format.group_size)
    groups = values.view(-1, packed.format.group_size)
    for first in range(0, len(groups), step):
        yield first, packed.groups(first, first + step), groups[first : first + step]


def _lowest(format: Format) -> tuple[float, int]:
    """Returns the value that code 0 would have as a normal number, and its float32 bits."""
    exponent = 1 - 2 ** (format.exponent_bits - 1)
    return 2.0**exponent, (127 + exponent) << 23


def _scrambled(bits: Tensor) -> Tensor:
    bits = bits & _WORD
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D & _WORD
    bits = (bits ^ (bits >> 15)) * (0x846CA68B - 2**32) & _WORD
    return bits ^ (bits >> 16)


def _noise(seed: int, first_group: int, like: Tensor) -> Tensor:
    groups, columns = (torch.arange(size, device=like.device) for size in like.shape)
    keys = _scrambled(seed + _scrambled(first_group + groups))
    return _scrambled(keys[:, None] + columns)


def _regroup(fields: Tensor, old_bits: int, new_bits: int) -> Tensor:
    """Repacks each row's bits, from the lowest up, into fields of another width."""
    old, new = (torch.arange(0, 24, bits, device=fields.device) for bits in (old_bits, new_bits))
    padded = torch.nn.functional.pad(fields.long(), (0, -fields.shape[1] % len(old)))
    words = (padded.view(len(fields), -1, len(old)) << old).sum(2, keepdim=True)
    cut: Tensor = (words >> new) & (2**new_bits - 1)
    return cut.flatten(1)[:, : fields.shape[1] * old_bits // new_bits]


def pack(values: Tensor, out: Packed, seed: int) -> None:
    """Quantizes `values` into `out`. A negative seed rounds to nearest, others stochastically."""
    format, dropped = out.format, 23 - out.format.mantissa_bits
    lowest, lowest_bits = _lowest(format)
    highest = (2 - 2.0**-format.mantissa_bits) * 2.0 ** (2 ** (format.exponent_bits - 1))
    for first, piece, groups in _pieces(out, values):
        x = groups.float()
        largest = x.abs().amax(1, keepdim=True)
        top = torch.full_like(largest, highest)  # With a scalar, torch would take a reciprocal.
        is_usable = largest.isfinite() & (largest > 0)
        factor = torch.where(is_usable, (top / largest).clamp(max=2.0**126), 0)
        scale = torch.where(largest > 0, (largest / top).clamp(min=2.0**-126), 0)
        scale = torch.where(largest.isfinite(), scale, torch.nan)

        size = (x * factor).abs().nan_to_num(highest)
        size = torch.maximum(size, size * (format.has_zero / 2) + lowest).clamp(max=highest)
        offset = 1 << (dropped - 1) if seed < 0 else _noise(seed, first, x) >> (32 - dropped)
        codes = (size.view(torch.int32) - lowest_bits + offset) >> dropped
        codes |= (groups.view(torch.int16 if groups.itemsize == 2 else torch.int32) < 0).int() << (
            format.bits - 1
        )
        piece.codes.copy_(_regroup(codes, format.bits, 8))
        piece.scales.copy_(scale.view(torch.uint8))


def unpack(packed: Packed, out: Tensor) -> None:
    """Dequantizes all of `packed` into `out`."""
    format = packed.format
    lowest, lowest_bits = _lowest(format)
    codes = torch.arange(2 ** (format.bits - 1), dtype=torch.int32, device=out.device)
    sizes = ((codes << (23 - format.mantissa_bits)) + lowest_bits).view(torch.float32)
    if format.has_zero:
        sizes = torch.minimum(sizes, 2 * (sizes - lowest))
    table = torch.cat([sizes, -sizes])
    for _, piece, groups in _pieces(packed, out):
        groups.copy_(table[_regroup(piece.codes, 8, format.bits)] * scales_of(piece))


def scales_of(packed: Packed) -> Tensor:
    """Returns a copy of the groups' scales, as a float32 column."""
    return packed.scales.clone(memory_format=torch.contiguous_format).view(torch.float32)
