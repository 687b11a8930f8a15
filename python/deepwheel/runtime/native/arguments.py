"""Packs tensors as the C structs dw_values and dw_view, and calls the library's functions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from . import abi, executor, library
from .tensors import DTYPE_CODES, check_writable

CODES = {**DTYPE_CODES, torch.bool: abi.Dtype.BOOL}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def values(tensor: Tensor | None) -> bytes:
    """Packs a contiguous tensor as a dw_values. The caller keeps the tensor alive."""
    if tensor is None:
        return b""
    return abi.VALUES.pack(data=tensor.data_ptr(), type=CODES[tensor.dtype])


def view(tensor: Tensor | None) -> bytes:
    """Packs up to four dimensions as a dw_view. Any of size 1 broadcasts, except the last."""
    if tensor is None:
        return b""
    *strides, last = (stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride()))
    strides = [0] * (3 - len(strides)) + strides
    last = last if tensor.shape[-1] > 1 else 1
    return abi.VIEW.pack(values=values(tensor), strides=abi.four_integers(*strides, last))


def dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor with a stride of 1 in its last dimension, copying it only if needed."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _is_aligned(tensor: Tensor, unit: int) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % unit == 0


def aligned(tensor: Tensor, unit: int) -> Tensor:
    """Returns the tensor contiguous and aligned to `unit` bytes, copying it only if needed."""
    is_fit = _is_aligned(tensor, unit)
    return tensor if is_fit else tensor.clone(memory_format=torch.contiguous_format)


@contextmanager
def writing(out: Tensor, unit: int, source: Tensor | None = None) -> Iterator[Tensor]:
    """Yields a contiguous, aligned tensor for a kernel to write, whose values end up in `out`.

    It is `out` itself if that is suitable and shares no storage with `source`.
    """
    check_writable("the output", out)
    memory = out.untyped_storage().data_ptr()
    shared = source is not None and source.untyped_storage().data_ptr() == memory
    if _is_aligned(out, unit) and not shared:
        yield out.data
    else:
        yield (dense := out.new_empty(out.shape))
        out.data.copy_(dense)


def seed(is_stochastic: bool) -> int:
    """Returns a seed for stochastic rounding, or -1 to round to nearest.

    It comes from torch's CPU generator, so that reading it needs no GPU synchronization.
    """
    return int(torch.randint(2**32, (), device="cpu")) if is_stochastic else -1


def call(function: str, job: bytes, device: torch.device) -> None:
    """Calls a library function with a packed struct on that device, and raises if it fails."""
    library.check(getattr(library.library(), function)(job, executor.executor(device)))
