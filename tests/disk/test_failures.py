"""Each failure names the file and the cause, and leaves a handle that works."""

import errno
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from _deepwheel.native.files import tensor_files

from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from .values import random_bytes, raw

pytestmark = pytest.mark.by_system
DATA = random_bytes(40_000)


@pytest.fixture(autouse=True)
def _works_afterwards(handle, tmp_path):
    yield
    assert handle.sync_pwrite(DATA, tmp_path / "afterwards") == 1
    assert (tmp_path / "afterwards").read_bytes() == raw(DATA)


def fails(call, path, code, pattern=""):
    with pytest.raises(OSError, match=f"{re.escape(str(path))}.*{pattern}") as caught:
        call()
    assert isinstance(caught.value, RuntimeError)
    assert caught.value.errno in code if isinstance(code, tuple) else caught.value.errno == code
    assert caught.value.filename == str(path)


def test_a_missing_file_or_folder(handle, file):
    fails(lambda: handle.sync_pread(DATA.clone(), file), file, errno.ENOENT, "Check the path")
    fails(lambda: handle.write(DATA, file / "inside", False), file / "inside", errno.ENOENT)
    assert not file.exists()


def test_a_folder(handle, tmp_path):
    for call in (handle.sync_pread, handle.sync_pwrite):
        fails(lambda: call(DATA.clone(), tmp_path), tmp_path, (errno.EISDIR, errno.EACCES))  # noqa: B023


@pytest.mark.parametrize("step", [1, 2])
def test_a_short_file_leaves_the_buffer_alone(handle, file, step):
    file.write_bytes(bytes(20_000))
    buffer = DATA.clone()
    fails(lambda: handle.sync_pread(buffer[::step], file, 1), file, errno.EIO, "only 20000 bytes")
    assert torch.equal(buffer, DATA)


def test_the_other_requests_go_on(handle, tmp_path):
    copy = torch.zeros(2 * len(DATA), dtype=torch.uint8)[::2]
    for name in ("no/first", "good", "no/second"):
        handle.async_pwrite(DATA, tmp_path / name)
    handle.async_pread(copy, tmp_path / "good")
    fails(handle.wait, tmp_path / "no/first", errno.ENOENT, "1 more failed")
    assert torch.equal(copy, DATA)


def test_a_descriptor_that_is_read_only_or_closed(handle, file):
    file.write_bytes(b"old")
    with file.open("rb") as stream:
        handle.async_pwrite(DATA, descriptor := stream.fileno())
    fails(handle.wait, file, (errno.EBADF, errno.EACCES))
    assert file.read_bytes() == b"old"
    with pytest.raises(OSError, match="descriptor"):
        handle.async_pwrite(DATA, descriptor)


@linux_only
def test_a_full_disk_and_a_pipe(handle, file):
    fails(lambda: handle.sync_pwrite(DATA, "/dev/full"), "/dev/full", errno.ENOSPC, "Free some")
    os.mkfifo(file)
    fails(lambda: handle.sync_pread(DATA.clone(), file), file, errno.ESPIPE)


def with_limits(folder):
    import resource

    from _deepwheel.ops.async_io import aio_handle

    handle = aio_handle(4096)
    os.chdir(folder)
    Path("file").write_bytes(b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_001, resource.RLIM_INFINITY))
    fails(lambda: handle.sync_pwrite(DATA, "file", 3), "file", errno.EFBIG, "File too large")
    assert Path("file").read_bytes() == b"old"
    Path().chmod(0o555)
    if os.getuid() == 0:
        os.setuid(65534)
    fails(lambda: handle.sync_pwrite(DATA, "new"), "new", errno.EACCES, "Permission denied")


@linux_only
def test_a_size_limit_and_a_read_only_folder(tmp_path):
    (tmp_path / "limited").mkdir()
    in_fresh_process(with_limits, tmp_path / "limited")


def test_validation_sees_a_change(handle, file, monkeypatch):
    finish = tensor_files.TensorFiles.finish
    with monkeypatch.context() as patch:
        patch.setattr(
            tensor_files.TensorFiles, "finish", lambda self: (finish(self), file.write_bytes(b"x"))
        )
        fails(lambda: handle.write(DATA, str(file), True), file, errno.EIO, "differs")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"buffer": b"bytes"}, TypeError, "must be a tensor"),
        ({"buffer": torch.empty(3, device="meta")}, ValueError, "meta device"),
        ({"buffer": torch.ones(3).to_sparse()}, TypeError, "not dense"),
        ({"buffer": torch.ones(1).expand(3)}, ValueError, "expanded"),
        ({"file_offset": -1}, ValueError, "file_offset is -1"),
        ({"file_offset": 2**64}, ValueError, "file_offset is"),
        ({"file_offset": 1.0}, TypeError, "integer"),
        ({"filename": "a\0b"}, ValueError, "no file can be called"),
        ({"filename": ""}, ValueError, "no file can be called"),
        ({"filename": None}, TypeError, "NoneType"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(handle, file, change, error, message):
    with pytest.raises(error, match=message):
        handle.async_pread(**{"buffer": DATA.clone(), "filename": file, **change})


@pytest.mark.parametrize("name", ["block_size", "queue_depth", "intra_op_parallelism"])
@pytest.mark.parametrize("value", [0, -1, 2**31, sys.maxsize * 4])
def test_bad_settings_are_refused(aio, name, value):
    with pytest.raises(ValueError, match=f"{name} is .* must be from 1 to"):
        aio.aio_handle(**{name: value})


def fail_unnoticed(handle, file):
    file.write_bytes(raw(DATA))
    with file.open("rb") as stream:
        handle.async_pwrite(DATA, stream.fileno())


REFUSED = (errno.EBADF, errno.EACCES)


def test_an_unnoticed_write_fails_the_next_use_of_its_handle(aio, handle, file):
    fail_unnoticed(handle, file)
    fails(lambda: handle.sync_pwrite(DATA, file.with_name("other")), file, REFUSED)
    assert aio.aio_handle().sync_pread(DATA.clone(), file) == 1  # The caller knows by now.


@pytest.mark.filterwarnings("ignore:Nothing waited")
@pytest.mark.parametrize("is_dropped", [False, True])
def test_an_unnoticed_write_fails_the_next_use_of_its_file(aio, handle, file, is_dropped):
    writer = aio.aio_handle()
    fail_unnoticed(writer, file)
    if is_dropped:
        del writer
    assert handle.sync_pwrite(DATA, file.with_name("other")) == 1
    spelling = file.parent / ".." / file.parent.name / file.name
    fails(lambda: handle.async_pread(DATA.clone(), spelling), file, REFUSED, "write the file again")
    assert handle.sync_pwrite(DATA, file) == 1
    if not is_dropped:
        fails(writer.wait, file, REFUSED)


@pytest.mark.filterwarnings("ignore:Nothing waited")
def test_an_unnoticed_write_is_forgotten_with_its_file(aio, handle, file):
    fail_unnoticed(aio.aio_handle(), file)
    file.unlink()
    assert handle.sync_pwrite(DATA, file) == 1
