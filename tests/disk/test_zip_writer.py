"""Saves and loads real checkpoints through each path of DeepSpeed that calls the CRC functions."""

import io
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from _deepwheel.native import library
from _deepwheel.ops import async_io

from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import needs_release
from . import runs

pytestmark = [
    needs_release(">=0.20.4"),
    pytest.mark.skipif(not hasattr(torch.serialization, "skip_data"), reason="needs torch 2.5"),
    pytest.mark.skipif(not async_io.has_fast_crc32(), reason="needs CRC instructions"),
]


def calls():
    return library.info().checksum_calls


def load_checked(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=False)


def make_state():
    torch.manual_seed(0)
    weight = torch.randn(1111, 777)
    small = {"half": torch.randn(4099).bfloat16(), "empty": torch.ones(0), "tiny": torch.ones(3)}
    # Text mode on Windows would change these bytes, or stop at them.
    controls = torch.tensor([13, 10, 26] * 999, dtype=torch.uint8)
    return {"weight": weight, "view": weight[5:9], **small, "controls": controls}


def save(handle, path, state, double_buffer=True, threads=3, source=None):
    from deepspeed.io import FastFileWriter, FastFileWriterConfig
    from deepspeed.io.fast_file_writer import _zip_plan_works

    assert _zip_plan_works()  # Its trial computes CRCs too, so it comes before the count.
    buffer = handle.new_cpu_locked_tensor(1 << 20, torch.empty(0, dtype=torch.uint8))
    config, before = FastFileWriterConfig(handle, buffer, double_buffer), calls()
    writer = FastFileWriter(str(path), config, threads)
    writer.save(state, source=source)
    writer.close()
    assert calls() > before
    torch.testing.assert_close(load_checked(path), state, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("double_buffer", [False, True])
@pytest.mark.by_system
def test_the_file_is_what_torch_would_save(handle, file, double_buffer, threads):
    file.write_bytes(bytes(5_000_000))
    save(handle, file, state := make_state(), double_buffer, threads)
    torch.save(state, plain := io.BytesIO())
    assert file.read_bytes() == plain.getvalue()


@pytest.mark.by_system
def test_tensor_sources_are_copied_and_then_checksummed(handle, file):
    """DeepSpeed takes this path for a GPU's tensors: torch copies, and crc32() follows."""
    source = mock.Mock(
        request=lambda pieces: pieces,
        collect=lambda pieces: [torch.from_numpy(each.memory()[a:b]) for each, a, b in pieces],
    )
    with mock.patch.object(async_io, "crc32", wraps=async_io.crc32) as crc32:
        save(handle, file, make_state(), source=source)
    assert crc32.called


@pytest.mark.by_system
def test_a_mapped_checkpoint_is_saved_again(handle, file, tmp_path):
    from deepspeed.io import FastFileReader

    torch.save(make_state(), first := str(tmp_path / "first"))
    reader = FastFileReader()
    source = reader.mapped_source(first)
    save(handle, file, torch.load(first, mmap=True), source=source)
    assert (source.src_bytes > 0) == (sys.platform == "linux")
    whole = (tmp_path / "first").read_bytes()
    assert reader.read_ranges(first, [(1, len(whole) - 1)])[0].tobytes() == whole[1:]


def test_the_converter_can_fall_back_when_memory_runs_out():
    from deepspeed.checkpoint import aio_io

    with (
        mock.patch.object(async_io.locked, "zeros", side_effect=MemoryError("no memory")),
        pytest.raises(aio_io.Unsupported, match="no memory"),
    ):
        aio_io._pinned(async_io.aio_handle(), 4096)


def zero_engine(seed, stage=2, **checkpoint):
    config = runs.settings("", optimizer=False, parameters=False, checkpoint=checkpoint)
    return runs.engine_for({**config, "zero_optimization": {"stage": stage}}, seed)


def save_after_a_step(engine, folder):
    runs.train(engine, runs.batches()[:1], uses_disk=False)
    engine.save_checkpoint(str(folder), "tag")


def check_files_and_resume(engine, folder, tag):
    files = [*(folder / tag).rglob("*.pt")]
    assert len(files) >= 2
    for each in files:
        load_checked(each)
    engine.load_checkpoint(str(folder), tag)
    losses = runs.train(engine, runs.batches()[:2], uses_disk=False)
    assert losses == pytest.approx(runs.reference_losses()[1:3], abs=1e-4)


def resume_from_the_fast_writer(folder, stage, is_decoupled=False, rank=0, ranks=1):
    if ranks > 1:
        runs.join(folder, rank, ranks, "gloo")
    from deepspeed.io.fast_file_writer import _zip_plan_works

    assert _zip_plan_works()
    writer = {"type": "fast", "io_buffer_size": 1 << 22, "decoupled": is_decoupled}
    engine, before = zero_engine(0, stage, writer=writer), calls()
    save_after_a_step(engine, folder)
    assert engine.save_non_zero_checkpoint == (rank == 0 or stage == 3)
    engine.destroy()  # A decoupled writer finishes here, in a process with its own counter.
    assert is_decoupled or calls() > before
    check_files_and_resume(zero_engine(1, stage), folder, "tag")


@pytest.mark.parametrize(("stage", "is_decoupled"), [(2, False), (3, False), (2, True)])
def test_an_engine_resumes_from_the_fast_writer(tmp_path, stage, is_decoupled):
    in_fresh_process(resume_from_the_fast_writer, tmp_path, stage, is_decoupled, PATH="")


@linux_only
def test_two_ranks_resume_from_the_fast_writer(tmp_path):
    def one_rank(rank):
        in_fresh_process(resume_from_the_fast_writer, tmp_path, 2, False, rank, 2)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(one_rank, (0, 1)))


def resume_from_a_converted_checkpoint(folder, workers):
    from deepspeed.checkpoint import aio_io, ds_to_universal
    from deepspeed.io.fast_file_writer import _zip_plan_works

    assert _zip_plan_works()
    before = calls()
    aio_io.SAVE_WINDOW = 1 << 20  # Or each process would lock 512 MiB.
    save_after_a_step(zero_engine(0), folder)
    arguments = [
        *("--input_folder", str(folder / "tag"), "--output_folder", str(folder / "universal")),
        *("--num_extract_workers", "1", "--num_merge_workers", str(workers)),
        "--inject_missing_state",
    ]
    with mock.patch.object(sys, "argv", ["ds_to_universal", *arguments]):
        ds_to_universal.main(ds_to_universal.parse_arguments())
    assert aio_io.enabled() == (sys.platform == "linux")
    if workers == 1 and aio_io.enabled():
        assert calls() > before
    check_files_and_resume(zero_engine(1, load_universal=True), folder, "universal")


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=linux_only)])
def test_an_engine_resumes_from_a_universal_checkpoint(tmp_path, workers):
    in_fresh_process(resume_from_a_converted_checkpoint, tmp_path, workers, PATH="")
