"""The gradients of what rowwise.py computes. Callers have checked the tensors."""

from __future__ import annotations

import struct

import torch
from torch import Tensor

from . import packing
from .rowwise import NO_DROPOUT, Dropout, Function

_BACKWARD = struct.Struct("=4qd dq q7Q")
_MOST_ROWS_PER_TASK = 32
_BLOCKS_TO_FILL_A_GPU = 1024


def backward_rows(
    gradient: Tensor,
    function: Function = Function.IDENTITY,
    x: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
    carried: Tensor | None = None,
    eps: float = 0.0,
    dropout: Dropout = NO_DROPOUT,
    in_place: bool = False,
) -> tuple[Tensor, ...]:
    """See dw_backward. All are contiguous, and of one type.

    Returns the gradient of x, and then that of a bias; for a norm, those of its shift and gain.
    """
    width = gradient.shape[-1]
    rows = gradient.numel() // width
    per_task = _MOST_ROWS_PER_TASK if gradient.is_cpu else rows // _BLOCKS_TO_FILL_A_GPU
    per_task = min(max(per_task, 1), _MOST_ROWS_PER_TASK)
    kinds = {Function.SOFTMAX: 0, Function.LAYER_NORM: 2}.get(function, 1)
    sums = gradient.new_empty((-(-rows // per_task), kinds, width), dtype=torch.float32)
    out = gradient if in_place else torch.empty_like(gradient)
    if rows:
        arrays = (gradient, x, bias, gain, carried, out, sums if kinds else None)
        arguments = _BACKWARD.pack(
            *(rows, width, per_task, function, eps, *dropout, packing.CODES[gradient.dtype]),
            *(0 if each is None else each.data_ptr() for each in arrays),
        )
        packing.call("dw_backward_rows", arguments, gradient.device)
    return (out, *sums.sum(0).to(gradient.dtype)) if kinds else (out,)
