"""The fixes for Trainer, accelerate and other programs that drive DeepSpeed."""

from .fix import Fix

FIXES: tuple[Fix, ...] = ()
