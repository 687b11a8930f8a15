"""The tests run against installed wheels, which `python3 dev.py test` builds and installs."""

import os
import sys

import pytest

os.environ.setdefault("DS_ACCELERATOR", "cpu")
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # On CUDA, transformers would download code to run.
# Tests run side by side, where a thread that spins takes another's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

LARGE = ("test_limits.py", "test_transfers.py")
IS_SIMULATED = "SIMULATED_CUDA_RUNTIME" in os.environ


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in LARGE:  # Two of them at once would not fit in memory.
            item.add_marker(pytest.mark.xdist_group("large"))


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    import torch

    if not torch.cuda.is_available():
        assert not IS_SIMULATED, "The simulated CUDA runtime did not start."
        pytest.skip("needs a GPU, or the simulation that `dev.py test --cuda` starts")
    if IS_SIMULATED and (marker := item.get_closest_marker("needs_hardware")):
        pytest.skip(f"needs a real GPU: {marker.args[0]}")
    if not IS_SIMULATED and item.get_closest_marker("needs_simulation"):
        pytest.skip("needs the simulated CUDA runtime")
