"""The binding's side of CUDA, with the emulator or with no driver at all."""

import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch
from _deepwheel.native import executor
from _deepwheel.native.files import locked
from _deepwheel.native.optimizers import step

from ..optimizers.kinds import FUSED_ADAM, FUSED_LAMB, Pair, parameter
from ..support import emulator
from ..support.machine import linux_only
from ..support.processes import in_fresh_process, run

pytestmark = emulator.needs_no_gpu


def step_as_if_on_a_gpu():
    step.executor = lambda device: executor.on_gpu(0, 0)
    FUSED_ADAM.make([parameter(4)]).step()


def test_with_no_driver():
    with pytest.raises(RuntimeError, match=r"no NVIDIA driver\. Install"):
        in_fresh_process(step_as_if_on_a_gpu)


def cpu_steps_leave_the_driver_alone():
    stand_in = emulator.load()
    stand_in.emulator_fail_once(b"cuInit", 100)
    Pair(FUSED_ADAM, [parameter(4)]).step()
    with pytest.raises(RuntimeError, match="start CUDA"):  # The failure was still waiting.
        step_as_if_on_a_gpu()


def test_the_driver_is_untouched_until_a_gpu_is_used():
    in_fresh_process(cpu_steps_leave_the_driver_alone, EMULATOR=emulator.path())


def test_the_tensors_gpu_and_its_current_stream_are_used(monkeypatch):
    stand_in = emulator.load()
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {3: 1 << 40}.get, raising=False)
    monkeypatch.setattr(step, "executor", lambda _: executor.executor(torch.device("cuda", 3)))
    pair = Pair(FUSED_ADAM, [parameter(4)])
    pair.step()
    pair.check()
    assert (stand_in.emulator_last_gpu(), stand_in.emulator_last_stream()) == (3, 1 << 40)


@pytest.mark.parametrize(("second_gpu", "works"), [(2, True), (10, False)])
def test_a_step_over_two_gpus_moves_both_or_neither(monkeypatch, second_gpu, works):
    emulator.load()
    pair = Pair(FUSED_LAMB, [parameter(7), parameter(8), parameter(7)])
    # Two names for host memory stand for the two GPUs.
    gpus = {torch.device("cpu", 0): 1, torch.device("cpu", 1): second_gpu}
    monkeypatch.setattr(step.parameter_table, "pack_if_ready", lambda batch: None)
    monkeypatch.setattr(step, "_device_of", lambda t: torch.device("cpu", t.numel() - 7))
    monkeypatch.setattr(step, "executor", lambda device: executor.on_gpu(gpus[device], 0))
    if works:
        pair.step_reference()
        pair.ours.step()
        assert pair.ours.get_lamb_coeffs() == pytest.approx(pair.reference.trust, rel=1e-5)
    else:
        with pytest.raises(RuntimeError, match="GTX 10"):
            pair.ours.step()
    pair.check()


@pytest.mark.parametrize(("device", "message"), [("cuda:0", "ROCm"), ("mps", "mps")])
def test_other_makers_gpus_are_refused(monkeypatch, device, message):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(ValueError, match=f"{message}.* offload"):
        executor.executor(torch.device(device))


@linux_only
def test_the_doctor_lists_each_gpu_with_its_image():
    doctor = Path(sys.executable).with_name("ds_doctor")
    folder = Path(emulator.path()).parent
    report = json.loads(run(doctor, "--json", check=False, LD_LIBRARY_PATH=folder).stdout)
    assert report["cuda_driver"] == "12.0"
    assert report["gpus"][1] == {"name": "Emulated GPU 1", "capability": "6.1", "image": "sm_60"}
    assert report["gpus"][10]["image"] is None
    assert {"sm_60", "compute_120"} <= set(report["cuda_images"])
    assert "sm_75" in report["torch_images"]
    # The tests' torch is for CUDA 13.
    assert [check["name"] for check in report["checks"] if not check["ok"]] == ["old driver"]


def test_pinning_starts_no_gpu_and_needs_no_kernel(monkeypatch):
    def is_registered(tensor):
        return emulator.load().emulator_is_registered(ctypes.c_void_p(tensor.data_ptr()))

    emulator.load()
    assert not is_registered(locked.zeros(9, torch.uint8))
    monkeypatch.setattr(locked, "_gpu_in_use", lambda: 10)  # too old for our kernels
    assert is_registered(locked.zeros(9, torch.uint8))
