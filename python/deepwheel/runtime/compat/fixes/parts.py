"""The fixes to schedulers, data loaders and other parts around the engine."""

from .fix import Fix

FIXES: tuple[Fix, ...] = ()
