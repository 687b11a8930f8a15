"""The native calls on integer codes. Callers have checked the tensors, and made them contiguous."""

from __future__ import annotations

import struct
from typing import NamedTuple

from torch import Tensor

from . import packing

ASYMMETRIC, UNSIGNED = 1, 2


class Groups(NamedTuple):
    codes: Tensor | None  # None to round in place
    parameters: Tensor | None
    groups: int
    size: int
    bits: int
    flags: int

    def arguments(self) -> bytes:
        addresses = (
            0 if each is None else each.data_ptr() for each in (self.codes, self.parameters)
        )
        return struct.pack("=QQ4q", *addresses, *self[2:])


def quantize(values: Tensor, out: Groups, seed: int) -> None:
    arguments = packing.values(values) + out.arguments() + struct.pack("=q", seed)
    packing.call("dw_quantize", arguments, values.device)


def dequantize(groups: Groups, parts: int, out: Tensor) -> None:
    arguments = groups.arguments() + struct.pack("=q", parts) + packing.values(out)
    packing.call("dw_dequantize", arguments, out.device)
