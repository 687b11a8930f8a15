"""Tests ZeRO-Infinity, the fast file writer and ds_io through DeepSpeed's own code."""

import io
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ..support.machine import linux_only
from ..support.processes import in_fresh_process, run
from ..support.releases import is_release, needs_release
from ..training.runs import CUDA_BACKEND
from . import runs

ON_WINDOWS_TOO = dict.fromkeys(("float32", "fast-writer"), pytest.mark.by_system)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=ON_WINDOWS_TOO.get(each, ())) for each in runs.RUNS]
)
def test_a_run_follows_torch_and_resumes(tmp_path, name):
    if name == "fast-writer" and is_release("<0.17.1"):
        pytest.skip("needs DeepSpeed >=0.17.1")
    in_fresh_process(runs.follow_and_resume, tmp_path, name, PATH="")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["float32", "bfloat16", "pipelined", "fast-writer"])
def test_a_run_on_cuda(tmp_path, name):
    in_fresh_process(runs.follow_and_resume, tmp_path, name, CUDA_BACKEND, DS_ACCELERATOR="cuda")


@needs_release(">=0.13")
def test_a_checkpoint_moves_between_memory_and_disk(tmp_path):
    in_fresh_process(runs.resume_elsewhere, tmp_path)


@needs_release(">=0.13")
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    in_fresh_process(runs.refuse_misfits, tmp_path)


@needs_release(">=0.20.3")
@pytest.mark.slow(group="compat")
def test_muon_resumes_with_its_momentum_in_memory(tmp_path):
    in_fresh_process(runs.resume_muon, tmp_path, TORCHDYNAMO_DISABLE="1")


@linux_only
def test_two_ranks_follow_torch_and_resume(tmp_path):
    def one_rank(rank):
        in_fresh_process(
            runs.follow_and_resume, tmp_path, "float32", "gloo", rank, 2, OMP_NUM_THREADS="1"
        )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(one_rank, (0, 1)))


@needs_release(">=0.17.1")
@pytest.mark.parametrize("double_buffer", [False, True])
@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.by_system
def test_the_fast_writer_saves_over_a_longer_file(handle, file, double_buffer, is_zip):
    from deepspeed.io import FastFileWriter, FastFileWriterConfig

    state = {"lines": torch.full((9,), 10, dtype=torch.uint8), "weight": torch.randn(333, 99)}
    file.write_bytes(bytes(500_000))
    buffer = handle.new_cpu_locked_tensor(1 << 15, state["lines"])
    writer = FastFileWriter(str(file), FastFileWriterConfig(handle, buffer, double_buffer))
    torch.save(state, writer, _use_new_zipfile_serialization=is_zip)
    writer.close()
    torch.save(state, plain := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    assert file.stat().st_size == plain.tell()
    torch.testing.assert_close(torch.load(file, weights_only=False), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--read --handle --io_parallel 2", marks=needs_release(">=0.15.2,<0.17.1")),
        pytest.param("--read --io_parallel 2", marks=needs_release(">=0.17.1")),
        pytest.param(
            "--engine torch_fastio", marks=[needs_release(">=0.17.1"), pytest.mark.by_system]
        ),
    ],
)
def test_ds_io(tmp_path, options):
    (folder := tmp_path / "a földer").mkdir()
    script = "import deepspeed.nvme; deepspeed.nvme.ds_io_main()"
    place = ("--folder_to_device_mapping", f"{folder}:0")
    result = run(
        sys.executable,
        "-X",
        "utf8",
        "-c",
        script,
        *place,
        "--io_size",
        "3M",
        "--validate",
        *options.split(),
        PATH="",
    )
    assert float(re.search(r"E2E \w+ Speed = (\S+)", result.stdout)[1]) > 0
    assert [each.stat().st_size >> 20 for each in folder.iterdir()] == [3]
