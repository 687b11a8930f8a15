import pytest
import torch
from _deepwheel.native import rows

from .kinds import CPU_KINDS, FUSED_KINDS


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, params=["newest torch", "no DLPack interface"])
def _reader(request, monkeypatch):
    if request.param == "no DLPack interface":
        monkeypatch.setattr(rows, "_reader", lambda: rows._read_in_python)


@pytest.fixture(params=CPU_KINDS + FUSED_KINDS, ids=lambda kind: kind.name)
def kind(request):
    return request.param


@pytest.fixture(params=CPU_KINDS, ids=lambda kind: kind.name)
def cpu_kind(request):
    return request.param
