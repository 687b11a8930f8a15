"""The native calls for integer quantization. Callers pass checked, contiguous tensors."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from . import abi, arguments


class Groups(NamedTuple):
    """Integer codes in groups, with each group's quantization parameters, as in dw_integers."""

    codes: Tensor | None  # None to round in place
    parameters: Tensor | None
    groups: int
    size: int
    bits: int
    flags: int

    def packed(self) -> bytes:
        return abi.INTEGERS.pack(
            codes=arguments.address(self.codes),
            parameters=arguments.address(self.parameters),
            groups=self.groups,
            group_size=self.size,
            bits=self.bits,
            flags=self.flags,
        )


def quantize(values: Tensor, out: Groups, seed: int) -> None:
    job = abi.QUANTIZING.pack(values=arguments.values(values), output=out.packed(), seed=seed)
    arguments.call("dw_quantize", job, values.device)


def dequantize(groups: Groups, parts: int, out: Tensor) -> None:
    """Dequantizes `parts` equal parts of the codes, and writes their sum to `out`."""
    job = abi.DEQUANTIZING.pack(input=groups.packed(), parts=parts, output=arguments.values(out))
    arguments.call("dw_dequantize", job, out.device)
