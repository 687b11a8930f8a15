"""Packed minifloats, and the native calls on them. Callers have checked the float tensors."""

from __future__ import annotations

import struct
from typing import NamedTuple

from torch import Tensor

from . import packing

SCALE_BYTES = 4
QUAD = 4  # codes that fill a whole number of bytes
MAX_GROUP_SIZE = 1 << 30

_PACKED = struct.Struct("=QQ7q")


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    has_zero: bool
    group_size: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def code_bytes(self) -> int:
        """Of one group."""
        return self.group_size * self.bits // 8


class Packed(NamedTuple):
    """Contiguous uint8 tensors with a row for each group."""

    data: Tensor
    format: Format
    scales_apart: Tensor | None = None  # Otherwise each group's scale follows its codes.

    @property
    def codes(self) -> Tensor:
        return self.data[:, : self.format.code_bytes]

    @property
    def scales(self) -> Tensor:
        return self.data[:, -SCALE_BYTES:] if self.scales_apart is None else self.scales_apart

    @property
    def size(self) -> int:
        return self.data.shape[0] * self.format.group_size

    def groups(self, first: int, last: int) -> Packed:
        apart = None if self.scales_apart is None else self.scales_apart[first:last]
        return Packed(self.data[first:last], self.format, apart)

    def arguments(self) -> bytes:
        data, (*settings, group_size), apart = self
        (groups, stride), codes = data.shape, data.data_ptr()
        if apart is None:
            scales, scale_stride = codes + stride - SCALE_BYTES, stride
        else:
            scales, scale_stride = apart.data_ptr(), SCALE_BYTES
        return _PACKED.pack(codes, scales, stride, scale_stride, groups, group_size, *settings)


def pack(values: Tensor, out: Packed, seed: int) -> None:
    arguments = packing.values(values) + out.arguments() + struct.pack("=q", seed)
    packing.call("dw_pack", arguments, values.device)


def unpack(packed: Packed, out: Tensor) -> None:
    rest = struct.pack("=Qqq", 0, 1, packed.size)
    packing.call("dw_unpack", packed.arguments() + packing.values(out) + rest, out.device)


def unpack_rows(packed: Packed, indexes: Tensor, out: Tensor) -> None:
    """`indexes` is int64, and `out` has a row of whole quads for each."""
    rest = struct.pack("=Qqq", indexes.data_ptr(), *out.shape)
    packing.call("dw_unpack", packed.arguments() + packing.values(out) + rest, out.device)


def multiply(x: Tensor, weights: Packed, outputs: int, is_transposed: bool) -> Tensor:
    *outer, inputs = x.shape
    out = x.new_empty(*outer, outputs)
    sizes = struct.pack("=4q", x.numel() // inputs, inputs, outputs, is_transposed)
    arguments = weights.arguments() + packing.values(x) + packing.values(out) + sizes
    packing.call("dw_multiply_packed", arguments, x.device)
    return out
