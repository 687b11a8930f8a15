"""Applies each part of the two-pass update to the module of DeepSpeed that it changes."""

from __future__ import annotations

from types import ModuleType

from . import buffers, plan, zero2, zero3


def in_two_passes(module: ModuleType) -> None:
    """Gives ZeRO with an offloaded DeepSpeed optimizer the two-pass update."""
    if hasattr(module, "DeepSpeedEngine"):
        plan.choose(module)
    elif hasattr(module, "DeepSpeedZeroOptimizer_Stage3"):
        zero3.connect(module)
        buffers.lend_optimizer_buffers(module)
    else:
        zero2.connect(module)
