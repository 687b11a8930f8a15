"""Tests garbage collection, forks and interrupts while requests are pending."""

import _thread
import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from _deepwheel.native.files import holds

from ..support.machine import linux_only
from ..support.processes import in_fresh_process, run
from .values import random_bytes, raw

pytestmark = pytest.mark.by_system
SIZE = 8 << 20


def test_a_dropped_or_freed_buffer_is_still_written(handle, file):
    data = random_bytes(SIZE)
    locked = handle.new_cpu_locked_tensor(SIZE, data).copy_(data)
    plain = data.clone()
    handle.async_pwrite(locked, file)
    handle.async_pwrite(plain, file, SIZE)
    assert handle.free_cpu_locked_tensor(locked)
    plain.data = torch.empty(0, dtype=torch.uint8)  # as DeepSpeed releases a tensor
    del locked
    torch.zeros(SIZE, dtype=torch.uint8)
    assert handle.wait() == 2
    assert file.read_bytes() == raw(data) * 2


def test_a_dropped_handle_finishes_and_reports(aio, file):
    gc.collect()
    data, handle = random_bytes(SIZE), aio.aio_handle(intra_op_parallelism=7)
    handle.async_pwrite(data, file)
    handle.async_pwrite(data, file / "inside")
    threads = psutil.Process().num_threads()
    with pytest.warns(RuntimeWarning, match="Nothing waited for this: .*inside"):
        del handle
    assert file.read_bytes() == raw(data)
    time.sleep(0.1)  # A joined thread may stay listed for a moment.
    assert psutil.Process().num_threads() <= threads - 7


def test_exiting_finishes_and_reports(file):
    script = (
        "import sys, torch; from _deepwheel.ops.async_io import aio_handle;"
        "h = aio_handle(4096, 2);"
        "data = h.new_cpu_locked_tensor(1 << 21, torch.ones(1)).fill_(1);"
        "h.async_pwrite(data, sys.argv[1]); h.async_pread(data, sys.argv[1], 1)"
    )
    assert "it has only" in run(sys.executable, "-c", script, file).stderr
    assert file.read_bytes() == raw(torch.ones(1 << 21))


def fork_in_mid_read(file):
    from _deepwheel.ops.async_io import aio_handle

    data, handle = random_bytes(SIZE), aio_handle(4096, 2)
    file.write_bytes(raw(data))
    copy = handle.new_cpu_locked_tensor(SIZE, data)
    handle.async_pread(copy, file)
    child = os.fork()
    is_right = False
    try:
        own = file.with_name(str(child))
        is_right = handle.wait() == 1 and handle.sync_pwrite(copy, own) == 1
        is_right = is_right and own.read_bytes() == raw(data)
        del handle, copy
    finally:
        if child == 0:
            os._exit(not is_right)
    assert is_right
    assert os.waitpid(child, 0)[1] == 0


@linux_only
def test_both_sides_of_a_fork_go_on(file):
    in_fresh_process(fork_in_mid_read, file)


def is_interrupted(wait):
    """The timer's thread can fire during the wait only if that releases the GIL."""
    has_returned = False
    # A shell's background job ignores SIGINT, and interrupt_main() would then do nothing.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.05, _thread.interrupt_main).start()
        wait()
        has_returned = True
        while True:
            time.sleep(0.01)
    except KeyboardInterrupt:
        return not has_returned
    finally:
        signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_ends_a_wait_and_loses_nothing(aio, file):
    handle, data = aio.aio_handle(4096, 1), random_bytes(SIZE)
    for count in (4, 32, 256):  # until the disk needs longer than the timer
        for _ in range(count):
            handle.async_pwrite(data, file)
        if is_interrupted(handle.wait):
            break
    assert handle.wait() == count
    assert file.read_bytes() == raw(data)


def test_threads_share_a_handle(handle, file):
    parts = random_bytes(40 * 10_001).split(10_001)
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(
            lambda index: handle.sync_pwrite(parts[index], file, index * 10_001), range(40)
        )
        assert set(counts) == {1}
    assert file.read_bytes() == raw(torch.cat(parts))


def test_handles_write_side_by_side_in_one_page(aio, file):
    handles, parts = [aio.aio_handle(4096) for _ in range(4)], random_bytes(200 * 9001).split(9001)
    for index, part in enumerate(parts):
        handles[index % 4].async_pwrite(part, file, index * 9001)
    assert sum(each.wait() for each in handles) == 200
    assert file.read_bytes() == raw(torch.cat(parts))


@pytest.mark.parametrize("name", ["async_pread", "async_pwrite"])
def test_a_storage_cannot_be_resized_until_its_last_transfer_ends(aio, handle, file, name):
    data, other = random_bytes(SIZE), aio.aio_handle()
    file.write_bytes(raw(data))
    buffer = data.clone()
    getattr(handle, name)(buffer[: SIZE // 2], file)
    getattr(other, name)(buffer[SIZE // 2 :], file, SIZE // 2)
    for each in (handle, other):
        for size in (0, 2 * SIZE):
            with pytest.raises(RuntimeError, match="not resizable"):
                buffer.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError, match="shared memory while"):
            buffer.share_memory_()
        assert each.wait() == 1
    assert torch.equal(buffer, data)
    with pytest.raises(ValueError, match="file_offset"):
        getattr(handle, name)(buffer, file, -1)
    buffer.untyped_storage().resize_(0)
    handle.sync_pwrite(data := data.clone(), file)
    assert data.share_memory_().is_shared()


def test_a_fixed_storage_stays_fixed(handle, file):
    buffer = handle.new_cpu_locked_tensor(9, torch.ones(1))
    handle.sync_pwrite(buffer, file)
    with pytest.raises(RuntimeError, match="not resizable"):
        buffer.untyped_storage().resize_(0)


@pytest.mark.parametrize("step", [1, 2])
def test_a_read_through_a_copy_notices_a_shrunk_buffer(handle, file, step, monkeypatch):
    monkeypatch.setattr(holds, "_flag_offset", lambda: None)
    file.write_bytes(bytes(SIZE))
    buffer = torch.ones(SIZE, dtype=torch.uint8)
    handle.async_pread(buffer[::step], file)
    buffer.untyped_storage().resize_(64)
    with pytest.raises(OSError, match="shrunk during a read"):
        handle.wait()
    assert handle.sync_pread(torch.ones(9), file) == 1
