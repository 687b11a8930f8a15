"""Runs a test on the CPU and on CUDA, and proves that our library did some of its work."""

import sys
from contextlib import contextmanager

import pytest
import torch
from _deepwheel.native import library
from torch.utils._device import _device_constructors

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
PLACES = ["host", CUDA]


class _RuntimeMustNameTheDevice(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None:
            caller = sys._getframe(1).f_globals["__name__"]
            assert not caller.startswith("_deepwheel"), f"{caller} made a tensor with no device."
        return func(*args, **kwargs)


@contextmanager
def tensors_on_cuda():
    """Makes cuda the default device, and fails if deepwheel's own code relies on the default."""
    with torch.device("cuda"), _RuntimeMustNameTheDevice():
        yield


def run_in(place, counter):
    """Makes the test's tensors in that place. `counter` names a field of library.info()."""
    calls = getattr(library.info(), counter)
    if place == "cuda":
        with tensors_on_cuda():
            yield place
    else:
        yield place
    assert getattr(library.info(), counter) > calls
