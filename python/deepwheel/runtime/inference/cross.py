"""The keys and values that a call's cross-attention reads."""

from __future__ import annotations

import torch
from torch import Tensor

from ..native.kv_cache import Shape
from .classes import can_read
from .growth import check_foreign, check_shape
from .plan import Plan
from .reasons import Routine


def keys_and_values(plan: Plan, cached: list[Tensor], batch: int, states: Tensor) -> list[Tensor]:
    """Returns each layer's, contiguous. If none is cached, it projects the encoder's states."""
    assert plan.cross
    heads, size = plan.cross.keys, plan.cross.size
    if not cached:
        if not can_read(states) or states.dim() != 3 or len(states) != batch or not states.numel():
            raise Routine("the encoder's states need a gradient, or have an unusual shape")
        projected = (linear(states).unflatten(2, (heads, size)) for linear in plan.encoders)
        cached = [each.transpose(1, 2).contiguous() for each in projected]
    check_shape(cached[0], batch, heads, size)
    check_foreign(cached, Shape(*cached[0].shape), plan.device)
    if torch.is_grad_enabled() and any(each.requires_grad for each in cached):
        raise Routine("a gradient is needed")
    return [*map(Tensor.contiguous, cached)]
