"""The fixes to how a config is read."""

from .fix import Fix

FIXES: tuple[Fix, ...] = ()
