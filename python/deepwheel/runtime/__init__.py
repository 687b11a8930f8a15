"""The native ops and the hook that gives them to DeepSpeed.

Each DeepSpeed wheel carries a copy of this package as `_deepwheel`, so imports in it are relative.
"""

import os

__version__ = "0.1.0"

# Noted as early as possible, so that a forked child can tell that it is one.
FIRST_PROCESS = os.getpid()
