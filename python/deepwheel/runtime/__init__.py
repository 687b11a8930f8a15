"""The native ops and the hook that gives them to DeepSpeed.

Each DeepSpeed wheel carries a copy of this package as `_deepwheel`, so imports in it are relative.
"""

import os

__version__ = "0.2.0"

# Recorded as early as possible, so that a fork can be detected later.
FIRST_PROCESS = os.getpid()
