"""Checks async_io's reads and writes against Python's own file I/O."""

import os
import random
import sys
from pathlib import Path

import psutil
import pytest
import torch
from _deepwheel.native.files import tensor_files

from ..support.machine import linux_only
from .values import random_bytes, raw

pytestmark = pytest.mark.by_system
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("seed", range(8))
def test_random_requests_follow_a_byte_array(aio, file, seed):
    choose = random.Random(seed)
    handle = aio.aio_handle(
        choose.choice([512, 12288, 2**20]),
        choose.choice([1, 8]),
        seed % 2,
        seed % 3,
        choose.choice([1, 3]),
    )
    model = bytearray()

    def up_to(most):
        return choose.choice([choose.randint(0, most), choose.randint(0, most) // 4096 * 4096])

    for _ in range(6):
        reads, count = [], choose.randint(1, 12)
        for _ in range(count):
            is_write = not model or choose.random() < 0.5
            offset = up_to(len(model) + 9000 * is_write)
            size, skew = up_to(70_000 if is_write else len(model) - offset), up_to(4096)
            buffer = handle.new_cpu_locked_tensor(skew + size, random_bytes(0))[skew:]
            if is_write:
                buffer.copy_(random_bytes(size, choose.random()))
                model.extend(bytes(max(0, offset + size - len(model)) if size else 0))
                model[offset : offset + size] = raw(buffer)
            else:
                reads.append((buffer, model[offset : offset + size]))
            assert (handle.async_pwrite if is_write else handle.async_pread)(
                buffer, str(file), offset
            ) == 0
        assert handle.wait() == count
        assert all(raw(buffer) == expected for buffer, expected in reads)
        assert file.read_bytes() == model


@pytest.mark.by_release
def test_every_function_takes_deepspeeds_arguments(aio, file):
    handle, name = aio.aio_handle(4096, 3, True, False, 2), str(file)
    getters = (
        "block_size",
        "queue_depth",
        "single_submit",
        "overlap_events",
        "intra_op_parallelism",
        "alignment",
    )
    assert [getattr(handle, f"get_{each}")() for each in getters] == [4096, 3, True, False, 2, 1024]
    calls = [
        lambda verb, buffer: (
            getattr(aio, f"aio_{verb}")(buffer, name, 4096, 2, False, True, True) == 0
        ),
        lambda verb, buffer: getattr(handle, verb)(buffer, name, True, 0) == 0,
        lambda verb, buffer: getattr(handle, f"p{verb}")(buffer, name, False, False) == 1,
        lambda verb, buffer: (
            (
                getattr(handle, f"p{verb}")(
                    buffer=buffer, filename=name, validate=True, **{"async": True}
                ),
                handle.wait(),
            )
            == (0, 1)
        ),
        lambda verb, buffer: (
            getattr(handle, f"sync_p{verb}")(buffer, filename=name, file_offset=0) == 1
        ),
    ]
    for seed, call in enumerate(calls):
        data, copy = random_bytes(10_001, seed), random_bytes(10_001, -1)
        assert call("write", data)
        assert call("read", copy)
        assert file.read_bytes() == raw(data) == raw(copy)
    assert handle.wait() == 0

    handle.async_pread(copy, name)
    assert handle.sync_pread(data, name) == 2
    floats = torch.zeros(3)
    assert aio.deepspeed_memcpy(floats, data[1:13]) == 0
    assert raw(floats) == raw(data[1:13])


@pytest.mark.parametrize("flags", [os.O_WRONLY, os.O_RDWR | os.O_APPEND])
def test_a_descriptor_may_be_closed_before_the_wait(handle, file, flags):
    file.write_bytes(b"\n" * 60_000)
    data, descriptor = random_bytes(50_001), os.open(file, flags)
    handle.async_pwrite(data, descriptor, 7)
    handle.async_pwrite(data[:2], fd=descriptor)
    os.close(descriptor)
    assert handle.wait() == 2
    assert file.read_bytes() == raw(data[:2]) + b"\n" * 5 + raw(data) + b"\n" * 9992
    file.unlink()  # Windows refuses while any copy of the descriptor is open.


VIEWS = {
    "whole": lambda each: each,
    "transposed": lambda each: each.transpose(0, 2),
    "stepped": lambda each: each[1:, :, ::2],
    "conjugate": lambda each: each.conj(),
    "scalar": lambda each: each[1, 2, 3],
    "parameter": lambda each: torch.nn.Parameter(each.transpose(1, 2)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("staging", [100, 3000, 2**20])
def test_any_tensor_moves_in_row_major_order(handle, file, monkeypatch, device, view, staging):
    monkeypatch.setattr(tensor_files, "STAGING_BYTES", staging)
    whole = torch.randn(3, 7, 20, dtype=torch.complex64, device=device)
    source, copy = VIEWS[view](whole), VIEWS[view](torch.zeros_like(whole))
    handle.async_pwrite(source, file, 5)
    handle.async_pread(copy, file, 5)
    assert handle.wait() == 2
    assert file.read_bytes() == bytes(5) + raw(source.resolve_conj())
    assert torch.equal(copy, source)


@pytest.mark.parametrize(
    "name",
    [
        "with spaces",
        "données",
        "模型/данные/🙂",
        "a/../b",
        "/".join(["long" * 20] * 5),
        "%s {0} $HOME 'x'",
    ],
)
def test_paths(handle, tmp_path, name):
    prefix = "\\\\?\\" if sys.platform == "win32" else ""
    (tmp_path / "a").mkdir()
    real = Path(prefix + os.path.normpath(tmp_path / name))
    real.parent.mkdir(parents=True, exist_ok=True)
    data, copy = random_bytes(5000), random_bytes(5000, 1)
    handle.sync_pwrite(data, f"{tmp_path}/{name}")
    handle.sync_pread(copy, os.fsencode(tmp_path / name))
    assert real.read_bytes() == raw(data) == raw(copy)


def test_a_relative_path_is_taken_at_the_call(handle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handle.async_pwrite(torch.zeros(2**22), "file")
    handle.async_pwrite(torch.ones(1), "file")
    monkeypatch.chdir(tmp_path.parent)
    handle.wait()
    assert (tmp_path / "file").read_bytes()[:8] == raw(torch.tensor([1.0, 0]))


def test_more_requests_than_a_process_may_have_files(handle, tmp_path):
    data = random_bytes(4096)
    for index in range(1500):
        handle.async_pwrite(data, tmp_path / str(index % 50), index // 50 * 4096)
    assert handle.wait() == 1500
    assert all(each.read_bytes() == raw(data) * 30 for each in tmp_path.iterdir())


@linux_only
@pytest.mark.skipif(psutil.virtual_memory().available < 6 << 30, reason="needs 6 GiB of memory")
def test_one_request_past_4_gib_takes_little_memory(aio, file):
    handle, count = aio.aio_handle(queue_depth=8), 2**29 + 1001
    values = torch.arange(-1, count)[1:]  # not aligned, so every block is copied
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    try:
        handle.sync_pwrite(values, file, 8)
        assert file.stat().st_size == 8 + 8 * count
        with file.open("rb") as stream:
            stream.seek(2**32)
            assert stream.read() == raw(torch.arange(2**29 - 1, count))
        handle.sync_pread(values.zero_(), file, 8)
    finally:
        file.unlink()
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
    assert peak - before < 32 << 20
    assert all(
        torch.equal(part, torch.arange(index << 22, (index << 22) + len(part)))
        for index, part in enumerate(values.split(1 << 22))
    )
