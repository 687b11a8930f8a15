"""What DeepSpeed's fast file writer needs beside async_io."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def bytes_of(tensor: Tensor) -> Tensor:
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # contiguous() leaves any stride on a single value, and view() takes only 1.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def cast_to_byte_tensor(src_tensor: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """A view of a contiguous tensor, and otherwise a copy."""
    if isinstance(src_tensor, Tensor):
        return bytes_of(src_tensor)
    return [bytes_of(each) for each in src_tensor]
