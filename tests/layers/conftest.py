from contextlib import nullcontext

import pytest
import torch

from ..support.places import CUDA, PLACES, run_in, tensors_on_cuda


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=PLACES)
def place(request):
    yield from run_in(request.param, "inference_calls")


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """The default device, for tests of ops that only move values and so count no native call."""
    with tensors_on_cuda() if request.param == "cuda" else nullcontext():
        yield request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param
