"""A pytest plugin that prints which kernels each case launches in the emulator."""

import pytest

from tools.gpu_check.kernels import KERNELS

from ..support import emulator


def launches():
    return {name: emulator.load().emulator_launches_of(name.encode()) for name in KERNELS}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    before = launches()
    result = yield
    for name, count in launches().items():
        if count > before[name]:
            print(f"\nlaunch {name} by {item.nodeid}")
    return result
