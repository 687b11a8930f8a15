import pytest
import torch
from _deepwheel.native import executor, library

from ..support import emulator


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def _run_in(place, monkeypatch):
    """The test's tensors are made in that place, and our library must do some of the work."""
    if place == ("emulator" if torch.cuda.is_available() else "cuda"):
        pytest.skip("CUDA runs on a GPU if there is one, and otherwise in the emulator")
    calls = library.info().inference_calls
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
    assert library.info().inference_calls > calls


@pytest.fixture(params=["host", "emulator", "cuda"])
def place(request, monkeypatch):
    yield from _run_in(request.param, monkeypatch)


@pytest.fixture(params=["host", "cuda"])
def real_place(request, monkeypatch):
    """For tests that would take the emulator too long."""
    yield from _run_in(request.param, monkeypatch)


@pytest.fixture(params=["emulator", "cuda"])
def gpu_place(request, monkeypatch):
    yield from _run_in(request.param, monkeypatch)


@pytest.fixture(params=["gpt2", "llama"])
def family(request):
    return request.param
