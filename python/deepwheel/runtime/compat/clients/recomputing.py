"""Lets ZeRO-3 train adapters under torch's gradient checkpointing, as PEFT and Trainer use it."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..patching import Function, wrap


@functools.cache
def _detach_saved_weights() -> None:
    from torch.utils import checkpoint

    @wrap(checkpoint._recomputation_hook, "__init__")
    def _(original: Function, hooks: Any, *args: Any, **kwargs: Any) -> None:
        original(hooks, *args, **kwargs)

        @wrap(hooks, "pack_hook")
        def _(pack: Function, tensor: torch.Tensor) -> Any:
            return pack(tensor.detach() if hasattr(tensor, "ds_id") else tensor)


def keep_frozen_weights(module: Any) -> None:
    """Keeps a frozen weight's gathered data from its recomputation until its backward pass.

    With use_reentrant=False, torch saves an alias of a trained weight, but a frozen weight itself.
    ZeRO-3 empties that one as soon as its layer has run again.
    """

    @wrap(module.DeepSpeedZeRoOffload, "__init__")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        _detach_saved_weights()
        original(*args, **kwargs)
