"""F.linear for 16-bit floats on a CPU with no instructions for them, by tiles of float32.

There torch's own backward pass is tens of times slower, and would take most of a LoRA step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..native.matmul import by_torch, working_dtype
from .matmul import matmul

_FEW_ROWS = 16  # Up to here, torch's forward pass takes less time than widening the weight.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return matmul(x, lambda: weight).detach()  # A view could not be changed in place.

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_x, for_weight) = context.saved_tensors, context.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            matmul(gradient, lambda: weight, is_transposed=True) if for_x else None,
            by_torch(rows.t(), x.reshape(len(rows), -1)) if for_weight else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns F.linear(x, weight, bias), and is that very call wherever torch is quick."""
    if working_dtype(x) != x.dtype == weight.dtype and x.numel() and type(x) is Tensor:
        has_backward = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
        is_large = x.numel() > _FEW_ROWS * x.shape[-1]
        if (has_backward or is_large) and not torch._C._is_any_autocast_enabled():
            y: Tensor = _Linear.apply(x, weight)
            return y if bias is None else y + bias
    return torch.nn.functional.linear(x, weight, bias)
