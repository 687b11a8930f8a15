"""The tests run against installed wheels, which `python3 dev.py test` builds and installs."""

import os
import sys

os.environ.setdefault("DS_ACCELERATOR", "cpu")
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
