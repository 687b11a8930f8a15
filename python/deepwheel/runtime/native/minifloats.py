"""Packed minifloats, and the native calls on them. Callers have checked the float tensors."""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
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
    """Two uint8 tensors with a dense row for each group."""

    codes: Tensor
    scales: Tensor
    format: Format

    @classmethod
    def of(cls, rows: Tensor, format: Format) -> Packed:
        """DeepSpeed's layout: each group's scale follows its codes."""
        return cls(rows[:, : format.code_bytes], rows[:, format.code_bytes :], format)

    @property
    def size(self) -> int:
        return len(self.codes) * self.format.group_size

    def groups(self, first: int, last: int) -> Packed:
        return Packed(self.codes[first:last], self.scales[first:last], self.format)

    def arguments(self) -> bytes:
        codes, scales, (exponent_bits, mantissa_bits, has_zero, group_size) = self
        where = codes.data_ptr(), scales.data_ptr(), codes.stride(0), scales.stride(0)
        return _PACKED.pack(*where, len(codes), group_size, exponent_bits, mantissa_bits, has_zero)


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
    out = torch.empty((len(x), outputs), dtype=x.dtype, device=x.device)
    sizes = struct.pack("=4q", *x.shape, outputs, is_transposed)
    arguments = weights.arguments() + packing.values(x) + packing.values(out) + sizes
    packing.call("dw_multiply_packed", arguments, x.device)
    return out
