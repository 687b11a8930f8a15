"""The backward passes of the operations in rowwise.py. Callers have checked the tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from . import abi, arguments
from .abi import Function
from .rowwise import NO_DROPOUT, Dropout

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
    """Backpropagates through dropout(function(x + bias)). See dw_backward.

    Returns the gradient of x, and then that of the bias; for a layer norm, those of its shift and
    gain; for softmax, no more. All tensors must be contiguous, and of one dtype.
    """
    width = gradient.shape[-1]
    rows = gradient.numel() // width
    per_task = _MOST_ROWS_PER_TASK if gradient.is_cpu else rows // _BLOCKS_TO_FILL_A_GPU
    per_task = min(max(per_task, 1), _MOST_ROWS_PER_TASK)
    kinds = {Function.SOFTMAX: 0, Function.LAYER_NORM: 2}.get(function, 1)
    sums = gradient.new_empty((-(-rows // per_task), kinds, width), dtype=torch.float32)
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
            sums=sums.data_ptr() if kinds else 0,
        )
        arguments.call("dw_backward_rows", job, gradient.device)
    return (out, *sums.sum(0).to(gradient.dtype)) if kinds else (out,)
