"""Keeps DeepSpeed from compiling its own helpers, which takes a C++ compiler or triton."""

from __future__ import annotations

from types import ModuleType

from ..patching import Function, replace


def _unchanged(function: Function) -> Function:
    return function


def leave_muon_eager(module: ModuleType) -> None:
    """Disarms the decorator on Muon's functions, whose time goes to matrix products anyway."""
    replace(module, compile=lambda: _unchanged)


def leave_helpers_eager(module: ModuleType) -> None:
    """Disarms the decorator on the small helpers of MoE gates, MiCS and FPDT.

    Stock guards the call to torch.compile(), but a missing compiler shows only at the first use.
    """
    replace(module, jit_script_compat=_unchanged)
