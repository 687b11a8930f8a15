"""Runs a test on the CPU and on CUDA, and proves that our library did some of its work."""

import pytest
import torch
from _deepwheel.native import library

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
PLACES = ["host", CUDA]


def run_in(place, counter):
    """Makes the test's tensors in that place. `counter` names a field of library.info()."""
    calls = getattr(library.info(), counter)
    if place == "cuda":
        with torch.device("cuda"):
            yield place
    else:
        yield place
    assert getattr(library.info(), counter) > calls
