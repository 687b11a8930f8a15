"""Runs a test on the CPU, in the emulator or on a GPU."""

import pytest
import torch
from _deepwheel.native import executor, library

from . import emulator


def run_in(place, monkeypatch, counter):
    """The test's tensors are made in that place, and our library must do some of the work."""
    if place == ("emulator" if torch.cuda.is_available() else "cuda"):
        pytest.skip("CUDA runs on a GPU if there is one, and otherwise in the emulator")
    calls = getattr(library.info(), counter)
    if place == "cuda":
        with torch.device("cuda"):
            yield place
    elif place == "emulator":
        launches = emulator.load().emulator_launches()
        monkeypatch.setattr(executor, "executor", lambda device: executor.on_gpu(0, 0))
        yield place
        assert emulator.load().emulator_launches() > launches
    else:
        yield place
    assert getattr(library.info(), counter) > calls
