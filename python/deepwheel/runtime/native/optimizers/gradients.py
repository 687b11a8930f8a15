"""Adds a gradient to its sum on the CPU, and measures the sum in the same pass."""

from __future__ import annotations

import ctypes
import math

from torch import Tensor

from .. import abi, library
from ..arguments import values
from ..executor import executor
from ..tensors import check_dense


def take(total: Tensor, grad: Tensor | None, *, adds: bool = False) -> float:
    """Stores `grad` in `total`, or adds it there, and returns the norm of the result.

    The norm is not finite if a value is not. With no `grad`, `total` is only measured. It must be
    contiguous.
    """
    if grad is not None:
        check_dense("The gradient", grad)
        if not grad.is_cpu or grad.numel() != total.numel():
            raise ValueError(
                f"The gradient has {grad.numel()} values on {grad.device}, but its sum has "
                f"{total.numel()} on the CPU."
            )
        grad = grad.contiguous()
    check_dense("The sum of the gradients", total)
    if not total.is_contiguous():
        raise ValueError("The sum of the gradients must be contiguous. Pass a copy of it.")
    job = abi.GRADIENT_SUM.pack(sum=values(total), grad=values(grad), size=total.numel(), adds=adds)
    squares = ctypes.c_double()
    where = executor(total.device)
    library.check(library.library().dw_add_gradient(job, where, ctypes.byref(squares)))
    return math.sqrt(squares.value)
