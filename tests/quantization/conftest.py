import pytest
import torch
from _deepwheel.native import executor, library

from ..support.places import run_in


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["host", "emulator", "cuda"])
def place(request, monkeypatch):
    yield from run_in(request.param, monkeypatch, "quantizer_calls")


@pytest.fixture(params=["host", "cuda"])
def real_place(request, monkeypatch):
    yield from run_in(request.param, monkeypatch, "quantizer_calls")


@pytest.fixture(params=["host", "emulator", "cuda", "portable"])
def any_place(request, monkeypatch):
    """Also the plain torch form, which other devices get."""
    if request.param != "portable":
        yield from run_in(request.param, monkeypatch, "quantizer_calls")
        return
    calls = library.info().quantizer_calls
    monkeypatch.setattr(executor, "is_supported", lambda device: False)
    yield request.param
    assert library.info().quantizer_calls == calls
