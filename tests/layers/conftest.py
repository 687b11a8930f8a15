import pytest
import torch

from ..support.places import run_in


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["host", "emulator", "cuda"])
def place(request, monkeypatch):
    yield from run_in(request.param, monkeypatch, "inference_calls")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """For ops that only move values."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    with torch.device(request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param
