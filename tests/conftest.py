"""The tests run against installed wheels, which `python3 dev.py test` builds and installs."""

import os
import sys

import pytest

os.environ.setdefault("DS_ACCELERATOR", "cpu")
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Tests run side by side, where a thread that spins takes another's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

LARGE = ("test_limits.py", "test_transfers.py", "test_windows.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in LARGE:  # Two of them at once would not fit in memory.
            item.add_marker(pytest.mark.xdist_group("large"))
