"""Symptom checks for the fixes to disk offload, the fast file writer and ds_io."""

import errno
import importlib
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from ..disk import runs
from ..support.releases import is_release

FAST = {"checkpoint": {"writer": {"type": "fast", "io_buffer_size": 1 << 20}}}


def engine(folder, seed=0, **settings):
    return runs.engine_for(runs.settings(folder / f"swap{seed}", **settings), seed)


def swap_buffers(folder):
    engine(folder)


def swap_dtype(folder):
    weights = engine(folder).module.parameters()
    assert {each.ds_tensor.dtype for each in weights} == {torch.float32}


def swap_save(folder):
    first = engine(folder)
    Path(first.optimizer.optimizer_swapper.swap_folder, "stale.tensor.swp").touch()
    first.save_checkpoint(str(folder), "tag")
    copies = {each.name for each in (folder / "tag").rglob("*.swp")}
    assert copies
    assert "stale.tensor.swp" not in copies


def swap_resume(folder):
    first, second = engine(folder), engine(folder, seed=1)
    first.save_checkpoint(str(folder))
    second.load_checkpoint(str(folder))
    assert runs.loss_of(first, runs.batches()[0]) == runs.loss_of(second, runs.batches()[0])


def swap_asserts(folder):
    from deepspeed.runtime.swap_tensor import partitioned_optimizer_swapper as swapper

    uses = [lambda: swapper.swap_out_tensors(None, [], [])]
    if is_release(">=0.17.1"):
        from deepspeed.io import base_io_buffer

        uses.append(lambda: base_io_buffer.Base_IO_Buffer(None, None))
    for use in uses:
        with (
            mock.patch.object(sys, "flags", Namespace(optimize=1)),
            pytest.raises(RuntimeError, match="python -O"),
        ):
            use()


def register_once(folder):
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
    from deepspeed.ops.op_builder import PinMemoryBuilder

    tensor = PinMemoryBuilder().load().pin_handle().new_cpu_locked_tensor(8, torch.ones(1))
    with mock.patch.object(torch.cuda, "cudart", side_effect=AssertionError):
        assert not CUDA_Accelerator.register_host_memory(None, tensor.data_ptr(), tensor.nbytes)


def writer_buffer(folder):
    with mock.patch.object(torch.Tensor, "pin_memory", side_effect=RuntimeError("no GPU")):
        engine(folder, optimizer=False, parameters=False, **FAST)


def remove_from_os(*names):
    """Removes names that Windows lacks from `os`, for the rest of the check's process."""
    for name in names:
        vars(os).pop(name, None)


def writer_for(path):
    from deepspeed.io import FastFileWriter, FastFileWriterConfig
    from deepspeed.ops.op_builder import AsyncIOBuilder

    buffer = torch.zeros(4096, dtype=torch.uint8)
    return FastFileWriter(path, FastFileWriterConfig(AsyncIOBuilder().load().aio_handle(), buffer))


def write(path):
    writer = writer_for(path)
    writer.write(b"new")
    writer.close()


def writer_open(folder):
    remove_from_os("O_DIRECT")
    (folder / "file").write_bytes(b"older")
    write(folder / "file")
    assert (folder / "file").read_bytes() == b"new"


def writer_close(folder):
    write(folder / "file")
    assert str(folder / "file") not in [each.path for each in psutil.Process().open_files()]
    assert (folder / "file").read_bytes() == b"new"


def writer_zip(folder):
    def fstat_without_block_size(descriptor, real=os.fstat):
        return Namespace(st_size=real(descriptor).st_size)

    remove_from_os("pwrite")
    importlib.import_module("deepspeed.io")
    with (
        mock.patch.object(os, "fstat", fstat_without_block_size),
        mock.patch.object(os, "ftruncate", side_effect=AssertionError("Windows would write zeros")),
    ):
        writer = writer_for(folder / "file")
        writer.save(saved := torch.arange(5000))
        writer.close()
    assert torch.equal(torch.load(folder / "file"), saved)


def fast_reader(folder):
    def open_without_proc(path, *args, real=open, **kwargs):
        if path == "/proc/self/maps":
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", path)
        return real(path, *args, **kwargs)

    remove_from_os("pread")
    from deepspeed.io import FastFileReader

    (folder / "file").write_bytes(b"one\r\n\x1atwo")
    reader, path = FastFileReader(), str(folder / "file")
    assert reader.read_ranges(path, [(2, 7)])[0].tobytes() == b"e\r\n\x1atwo"
    with mock.patch("builtins.open", open_without_proc):
        assert reader.read_tensors([torch.ones(1)], path) == [None]


def no_fadvise(folder):
    remove_from_os("posix_fadvise")
    from deepspeed.checkpoint import autoep_universal

    (folder / "file").touch()
    autoep_universal._prefetch_key_ranges([str(folder / "file")])


def no_dd(folder):
    from deepspeed.nvme.ds_aio_handle import create_file

    with mock.patch.dict(os.environ, PATH=""):
        create_file(str(folder / "a b"), 1024)
    assert (folder / "a b").stat().st_size == 1024


def ds_io_arguments(*arguments):
    from deepspeed.nvme import ds_aio_args

    with (
        mock.patch.object(sys, "argv", ["ds_io", "--io_size", "4K", *arguments]),
        mock.patch("builtins.quit", side_effect=AssertionError, create=True),
    ):
        return ds_aio_args.get_validated_args()


def drive_letters(folder):
    (drive := folder / "C:").mkdir()
    assert ds_io_arguments("--folder_to_device_mapping", f"{drive}:0").mapping_dict == {
        "0": str(drive)
    }


def io_engines(folder):
    from deepspeed.nvme import io_engine

    io_engine._init_takslet(mock.Mock(parties=1, broken=False))
    for name in ("aio_basic", "torch_io", "torch_fastio"):
        arguments = ds_io_arguments("--folder", str(folder), "--engine", name)
        _, seconds, size = io_engine.io_engine_tasklet((arguments, 0, False))
        assert (seconds > 0, size) == (True, 3 * 4096)


def in_a_folder(check):
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder))


CHECKS = (
    *(swap_buffers, swap_dtype, swap_save, swap_resume, swap_asserts, register_once),
    *(writer_buffer, writer_open, writer_close, writer_zip, fast_reader, no_fadvise),
    *(no_dd, drive_letters, io_engines),
)
