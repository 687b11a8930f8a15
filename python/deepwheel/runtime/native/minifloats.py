"""Packed minifloats (FP4, FP6, FP8 and FP12), and the native calls on them.

Callers have checked the float tensors.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from . import abi, arguments

SCALE_BYTES = 4
QUAD = 4  # codes that fill a whole number of bytes
MAX_GROUP_SIZE = 1 << 30


class Format(NamedTuple):
    """A minifloat format, and the number of values that share one float32 scale."""

    exponent_bits: int
    mantissa_bits: int
    has_zero: bool
    group_size: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def code_bytes(self) -> int:
        """The bytes that one group's codes take, without its scale."""
        return self.group_size * self.bits // 8


class Packed(NamedTuple):
    """Quantized minifloat data, in contiguous uint8 tensors with one row for each group."""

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

    def _layout(self) -> dict[str, int]:
        data, format, apart = self
        stride, codes = data.shape[1], data.data_ptr()
        return {
            "codes": codes,
            "scales": codes + stride - SCALE_BYTES if apart is None else apart.data_ptr(),
            "code_stride": stride,
            "scale_stride": stride if apart is None else SCALE_BYTES,
            "group_size": format.group_size,
            "exponent_bits": format.exponent_bits,
            "mantissa_bits": format.mantissa_bits,
            "has_zero": format.has_zero,
        }

    def described(self) -> bytes:
        """Returns the bytes of the dw_packed struct that points to this data."""
        return abi.PACKED.pack(groups=self.data.shape[0], **self._layout())

    def as_matrix(self, outputs: int, inputs: int) -> bytes:
        """Returns the bytes of the dw_matrix struct whose weights are this data."""
        if outputs * inputs > self.size:
            raise ValueError(f"{self.size} values are too few for {outputs} x {inputs} weights.")
        fields = self._layout()
        weights = abi.VALUES.pack(data=fields.pop("codes"), type=abi.MINIFLOATS)
        scales = abi.VALUES.pack(data=fields.pop("scales"), type=abi.Dtype.FLOAT32)
        return abi.MATRIX.pack(
            weights=weights, scales=scales, bias=b"", outputs=outputs, inputs=inputs, **fields
        )


def pack(values: Tensor, out: Packed, seed: int) -> None:
    """Quantizes `values` into `out`. A negative seed rounds to nearest, others stochastically."""
    job = abi.PACKING.pack(input=arguments.values(values), output=out.described(), seed=seed)
    arguments.call("dw_pack", job, values.device)


def _unpack(packed: Packed, out: Tensor, indexes: Tensor | None, rows: int, width: int) -> None:
    job = abi.UNPACKING.pack(
        input=packed.described(),
        output=arguments.values(out),
        indexes=arguments.address(indexes),
        rows=rows,
        width=width,
    )
    arguments.call("dw_unpack", job, out.device)


def unpack(packed: Packed, out: Tensor) -> None:
    """Dequantizes all of `packed` into `out`."""
    _unpack(packed, out, indexes=None, rows=1, width=packed.size)


def unpack_rows(packed: Packed, indexes: Tensor, out: Tensor) -> None:
    """Dequantizes the rows that the int64 `indexes` select.

    `out` has one row for each index, and its width is a multiple of QUAD.
    """
    _unpack(packed, out, indexes, rows=out.shape[0], width=out.shape[1])
