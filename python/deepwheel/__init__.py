"""DeepSpeed's native ops without a compiler, and the tools that put them into a wheel."""

from .runtime import __version__
from .runtime.compat.hook import activate

__all__ = ["__version__", "activate"]
