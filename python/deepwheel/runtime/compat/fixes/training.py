"""The fixes that make the engine and ZeRO give plain torch's result."""

from .fix import Fix

FIXES: tuple[Fix, ...] = ()
