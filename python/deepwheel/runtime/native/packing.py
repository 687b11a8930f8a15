"""Tensors as the bytes of dw_values and dw_view, and the call that takes them."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from . import executor, library
from .tensors import DTYPE_CODES

CODES = {**DTYPE_CODES, torch.int8: 3, torch.bool: 4}

_VALUES = struct.Struct("=Qq")
_VIEW = struct.Struct("=Qq4q")
_NO_VALUES, NO_VIEW = bytes(_VALUES.size), bytes(_VIEW.size)


def values(tensor: Tensor | None) -> bytes:
    """Of a contiguous tensor, which the caller keeps alive."""
    return _NO_VALUES if tensor is None else _VALUES.pack(tensor.data_ptr(), CODES[tensor.dtype])


def view(tensor: Tensor | None) -> bytes:
    """Of a tensor with up to four dimensions. Those of size 1 broadcast, but for the last."""
    if tensor is None:
        return NO_VIEW
    *strides, last = (stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride()))
    strides = [0] * (3 - len(strides)) + strides
    last = last if tensor.shape[-1] > 1 else 1
    return _VIEW.pack(tensor.data_ptr(), CODES[tensor.dtype], *strides, last)


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def call(function: str, arguments: bytes, device: torch.device) -> None:
    library.check(getattr(library.library(), function)(arguments, executor.executor(device)))
