"""The backward passes of the operations in rowwise.py. Callers have checked the tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from . import abi, arguments
from .abi import Function
from .rowwise import NO_DROPOUT, Dropout

_MOST_ROWS_PER_TASK = 32
_WIDEST_HELD_ROW = 4096
_KINDS_OF_SUMS = {Function.SOFTMAX: 0, Function.LAYER_NORM: 2}


def _rows_per_task(gradient: Tensor, function: Function, rows: int, width: int) -> int:
    """Makes enough tasks to fill the device, and no more, since each adds a row of sums."""
    if gradient.is_cpu:
        return _MOST_ROWS_PER_TASK
    # src/cuda/rowwise.cpp chooses among these three kernels.
    is_element_wise = function < Function.LAYER_NORM
    if width % 8 == 0 and is_element_wise:  # A block takes 16 rows of 128 columns at a time.
        return 16 * min(max(rows * width // (16 * 128 * 384), 1), 4)
    blocks = 256 if width % 8 == 0 and width <= _WIDEST_HELD_ROW else 1024
    return min(max(rows // blocks, 1), _MOST_ROWS_PER_TASK)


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
    """Backpropagates through dropout(function(x + bias)). See dw_backward.

    Returns the gradient of x, and then that of the bias; for a layer norm, those of its shift and
    gain; for softmax, no more. All tensors must be contiguous, and of one dtype.
    """
    width = gradient.shape[-1]
    rows = gradient.numel() // width
    per_task = _rows_per_task(gradient, function, rows, width)
    kinds = _KINDS_OF_SUMS.get(function, 1)
    shape = -(-rows // per_task), kinds, width
    sums = gradient.new_empty(shape, dtype=torch.float32) if kinds else None
    out = gradient if in_place else torch.empty_like(gradient)
    if rows:
        job = abi.BACKWARD.pack(
            rows=rows,
            width=width,
            rows_per_task=per_task,
            function=function,
            eps=eps,
            dropout=dropout.packed(),
            type=arguments.CODES[gradient.dtype],
            gradient=gradient.data_ptr(),
            input=arguments.address(x),
            bias=arguments.address(bias),
            gain=arguments.address(gain),
            carried=arguments.address(carried),
            output=out.data_ptr(),
            sums=arguments.address(sums),
        )
        arguments.call("dw_backward_rows", job, gradient.device)
    return (out,) if sums is None else (out, *sums.sum(0).to(gradient.dtype).unbind())
