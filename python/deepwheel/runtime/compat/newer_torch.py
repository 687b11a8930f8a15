"""Lets older DeepSpeed releases run on a torch that has dropped what they use."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

import torch

from .patching import require_mention


def lend_jit_script(module: ModuleType) -> Callable[[], None] | None:
    """torch 2.16 has no torch.jit.script. DeepSpeed decorates plain functions with it."""
    require_mention(module, "script")
    if hasattr(torch.jit, "script"):
        return None
    vars(torch.jit)["script"] = lambda function: function
    return lambda: delattr(torch.jit, "script")  # Other libraries test for it.
