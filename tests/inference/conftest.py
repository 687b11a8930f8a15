import pytest
import torch

from ..support.places import PLACES, run_in


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=PLACES)
def place(request):
    yield from run_in(request.param, "inference_calls")


@pytest.fixture(params=["gpt2", "llama"])
def family(request):
    return request.param
