"""DeepSpeed's ragged_ops op: host buffers and views for inference v2."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..native.extents import span
from ..native.tensors import bytes_of, with_memory


def allocate_fast_host_buffer(device_mirror: Tensor) -> Tensor:
    return torch.empty(
        device_mirror.shape,
        dtype=device_mirror.dtype,
        device="cpu",
        pin_memory=device_mirror.is_cuda,
    )


def allocate_view_like(
    shape: Sequence[int], strides: Sequence[int], like: Tensor, buffer: Tensor, offset: int
) -> Tensor:
    """Returns a strided view of `buffer`, with the dtype of `like`.

    `offset` is in bytes. The view keeps the buffer alive.
    """
    if not with_memory("buffer", buffer).is_contiguous():
        raise ValueError("buffer has gaps. Pass a contiguous tensor.")
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        raise ValueError(f"The shape {tuple(shape)} and strides {tuple(strides)} make no view.")
    memory, unit = bytes_of(buffer), like.element_size()
    count = span(shape, strides)
    if offset < 0 or offset + count * unit > len(memory):
        raise IndexError(
            f"The view needs {count * unit} bytes from {offset}, but buffer has {len(memory)}."
        )
    if (memory.storage_offset() + offset) % unit:
        raise ValueError(f"The offset is {offset}, but {like.dtype} needs a multiple of {unit}.")
    return memory[offset : offset + count * unit].view(like.dtype).as_strided(shape, strides)


def allocate_view_on(tensor: Tensor, buffer: Tensor, offset: int) -> Tensor:
    return allocate_view_like(tensor.shape, tensor.stride(), tensor, buffer, offset)
