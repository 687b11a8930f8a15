"""Whole jobs through DeepSpeed's CUDA accelerator, on the newest release and on the oldest."""

import copy

import pytest
import torch

from ..disk import runs as disk_runs
from ..quantization import runs as lora_runs
from ..support import installs
from ..support.processes import in_fresh_process
from ..training import runs

pytestmark = pytest.mark.cuda


def on_release(version, function, *arguments):
    path = installs.our_wheel(version)
    in_fresh_process(function, *arguments, path=path, DS_ACCELERATOR="cuda", PATH="")


@torch.no_grad()
def generate_before_and_after_a_move():
    import deepspeed
    from _deepwheel.native import library

    from ..inference.models import generate, plain_model, tokens

    for family in ("gpt2", "llama"):
        torch.manual_seed(0)
        plain, prompt = plain_model(family).half().float(), tokens(2, 3)
        expected = generate(plain.double(), prompt, 6)
        # As XTTS does it: the model is on the CPU, and DeepSpeed moves it.
        model = deepspeed.init_inference(
            copy.deepcopy(plain).half(), dtype=torch.float32, replace_with_kernel_inject=True
        ).module
        assert model.device.type == "cuda"
        for device in ("cuda", "cpu", "cuda"):
            before = library.info()
            assert torch.equal(generate(model.to(device), prompt.to(device), 6).cpu(), expected)
            assert library.info().inference_calls > before.inference_calls
            assert (library.info().graph_replays > before.graph_replays) == (device == "cuda")


@pytest.mark.parametrize("version", [installs.NEWEST, installs.OLDEST])
def test_an_injected_model_moves_to_the_cpu_and_back(version):
    on_release(version, generate_before_and_after_a_move)


# The newest release's training runs lie beside their CPU forms.


def test_the_oldest_release_trains_with_cpu_offload(tmp_path):
    names = ["zero2", "zero3", "fused-adam", "fused-adam-zero3"]
    on_release(installs.OLDEST, runs.follow_and_resume, tmp_path, names)


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_the_oldest_release_trains_with_disk_offload(tmp_path, name):
    on_release(installs.OLDEST, disk_runs.follow_and_resume, tmp_path, name)


def test_the_oldest_release_that_has_it_trains_quantized_lora(tmp_path):
    on_release(installs.OLDEST_WITH_LINEAR, lora_runs.on_one_rank, tmp_path, None)
