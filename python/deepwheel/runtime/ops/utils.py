"""DeepSpeed's utils op, which its fast file writer needs along with async_io."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..native.tensors import bytes_of


def cast_to_byte_tensor(src_tensor: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """Returns each tensor's bytes as uint8: a view if it is contiguous, and otherwise a copy."""
    if isinstance(src_tensor, Tensor):
        return bytes_of(src_tensor, "src_tensor")
    return [bytes_of(each, "src_tensor") for each in src_tensor]
