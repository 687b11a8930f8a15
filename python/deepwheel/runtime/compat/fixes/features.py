"""The fixes to DeepSpeed's optional features and tools."""

from .fix import Fix

FIXES: tuple[Fix, ...] = ()
