import pytest
import torch

from ..support.places import run_in


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["host", "emulator", "cuda"])
def place(request, monkeypatch):
    yield from run_in(request.param, monkeypatch, "inference_calls")


@pytest.fixture(params=["host", "cuda"])
def real_place(request, monkeypatch):
    """For tests that would take the emulator too long."""
    yield from run_in(request.param, monkeypatch, "inference_calls")


@pytest.fixture(params=["emulator", "cuda"])
def gpu_place(request, monkeypatch):
    yield from run_in(request.param, monkeypatch, "inference_calls")


@pytest.fixture(params=["gpt2", "llama"])
def family(request):
    return request.param
