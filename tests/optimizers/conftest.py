import sys

import pytest
import torch
from _deepwheel.native import executor, library
from _deepwheel.native.optimizers import parameter_table, step

from ..support import emulator
from ..support.places import tensors_on_cuda
from .kinds import CPU_KINDS, FUSED_KINDS


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, params=["newest torch", "no DLPack interface"])
def _reader(request, monkeypatch):
    if request.param == "no DLPack interface":
        monkeypatch.setattr(parameter_table, "_reader", lambda: parameter_table._read_in_python)


# Windows has no simulated CUDA runtime, so there the emulator is given host tensors.
EMULATED_KINDS = FUSED_KINDS if sys.platform == "win32" else ()


def _case(kind, place, *marks):
    return pytest.param((kind, place), id=f"{kind.name}-{place}", marks=marks)


@pytest.fixture(
    params=[_case(kind, "host") for kind in CPU_KINDS + FUSED_KINDS]
    + [_case(kind, "emulator", emulator.needs_no_gpu) for kind in EMULATED_KINDS]
    + [_case(kind, "cuda", pytest.mark.cuda) for kind in FUSED_KINDS]
)
def kind(request, monkeypatch):
    """Each optimizer in each place where it runs. The test's tensors are made there."""
    kind, place = request.param
    if place == "cuda":
        with tensors_on_cuda():
            yield kind
    elif place == "emulator":
        stand_in = emulator.load()
        monkeypatch.setattr(step, "executor", lambda device: executor.on_gpu(0, 0))
        calls, launches = library.info().optimizer_calls, stand_in.emulator_launches()
        yield kind
        assert library.info().optimizer_calls == calls or stand_in.emulator_launches() > launches
    else:
        yield kind


@pytest.fixture(params=CPU_KINDS, ids=lambda kind: kind.name)
def cpu_kind(request):
    return request.param
