"""Lets ZeRO stages 1 and 2 share their updated weights through gloo."""

from __future__ import annotations

from typing import Any

from ..patching import Function, wrap


def detach_flat_weights(module: Any) -> None:
    """Keeps the flat buffer of weights out of autograd.

    These releases build it from the parameters with gradients on, and gloo then cannot write to it.
    """

    @wrap(module.DeepSpeedZeroOptimizer, "flatten_dense_tensors_aligned")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs).detach()
