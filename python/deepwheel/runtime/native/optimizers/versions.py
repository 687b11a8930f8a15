"""Tells autograd which tensors a step has written, so that a stale backward() raises."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import increment_version


@functools.cache
def _takes_a_list() -> bool:
    try:
        increment_version([])
    except (RuntimeError, TypeError):  # an older torch
        return False
    return True


def mark_changed(tensors: Sequence[Tensor]) -> None:
    """Adds one to each tensor's version counter, as an in-place torch op would."""
    if _takes_a_list():
        increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():  # It has no counter.
            increment_version(tensor)
