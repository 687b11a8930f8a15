import pytest
import torch
from _deepwheel.native import executor, library

from ..support.places import PLACES, run_in


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=PLACES)
def place(request):
    yield from run_in(request.param, "quantizer_calls")


@pytest.fixture(params=[*PLACES, "portable"])
def any_place(request, monkeypatch):
    """Like `place`, but also with the plain torch code that other devices get."""
    if request.param != "portable":
        yield from run_in(request.param, "quantizer_calls")
        return
    calls = library.info().quantizer_calls
    monkeypatch.setattr(executor, "is_supported", lambda device: False)
    yield request.param
    assert library.info().quantizer_calls == calls
