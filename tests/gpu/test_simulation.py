"""The simulated CUDA runtime refuses what a GPU would, so the cuda cases can fail in it."""

import importlib.util
import signal
import sys

import pytest
import torch
from _deepwheel.native import arguments, matmul
from _deepwheel.native.abi import Function
from _deepwheel.native.rowwise import map_dense_rows

from ..support import emulator
from ..support.places import tensors_on_cuda
from ..support.processes import run

pytestmark = [pytest.mark.cuda, pytest.mark.needs_simulation]


def test_there_is_no_nvcc_nccl_or_triton():
    from torch.utils.cpp_extension import CUDA_HOME

    found = CUDA_HOME, torch.distributed.is_nccl_available(), importlib.util.find_spec("triton")
    assert found == (None, False, None)


def test_our_kernels_run_in_the_emulator_on_torchs_current_stream():
    x, stream = torch.randn(3, 50, device="cuda"), torch.cuda.Stream()
    launches = emulator.load().emulator_launches()
    with torch.cuda.stream(stream):
        result = map_dense_rows(x, Function.SOFTMAX)
    assert emulator.load().emulator_launches() == launches + 1
    assert emulator.load().emulator_last_stream() == stream.cuda_stream
    torch.testing.assert_close(result.cpu(), x.cpu().softmax(-1))


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.matmul,
        torch.Tensor.mul_,
        lambda a, b: torch.cat([a, b]),
        lambda a, b: b.add_(a),
    ],
)
def test_torchs_ops_refuse_mixed_devices(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, device="cuda"), torch.ones(2))


@pytest.mark.parametrize("on_host", ["weight", "bias", "output"])
def test_a_kernel_cannot_reach_host_memory(on_host, monkeypatch):
    devices = {"weight": "cuda", "bias": "cuda", on_host: "cpu"}
    matrix = matmul.Matrix(
        torch.ones(8, 64, device=devices["weight"]), torch.ones(8, device=devices["bias"])
    )
    x, elsewhere, values = torch.ones(1, 64, device="cuda"), torch.ones(1, 8), arguments.values
    if on_host == "output":
        monkeypatch.setattr(
            arguments,
            "values",
            lambda each: values(elsewhere if each is not None and each.shape == (1, 8) else each),
        )
    with pytest.raises(RuntimeError, match="kernel matmul_row_float32: CUDA_ERROR_ILLEGAL_ADDRESS"):
        matmul.linear(x, matrix, x.dtype)


def test_the_host_cannot_reach_device_memory(tmp_path):
    program = "import ctypes, torch; x = torch.ones(9, device='cuda'); "
    program += "print(x.sum().item(), flush=True); "
    program += "ctypes.string_at(x.data_ptr(), 4)"
    result = run(sys.executable, "-c", program, check=False, cwd=tmp_path)
    assert (result.stdout, result.returncode) == ("9.0\n", -signal.SIGSEGV)


def test_the_tests_default_device_cannot_hide_a_forgotten_one():
    with tensors_on_cuda():
        assert torch.empty(1).is_cuda
        with pytest.raises(AssertionError, match="made a tensor with no device"):
            eval("torch.empty(1)", {"__name__": "_deepwheel.example", "torch": torch})


def test_cuda_has_a_random_state_of_its_own():
    on_cpu, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(9, device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(on_gpu)
    assert torch.equal(torch.rand(9, device="cuda"), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)
