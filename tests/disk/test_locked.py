import gc
import os
import warnings
from pathlib import Path

import psutil
import pytest
import torch
from _deepwheel.native.files import locked
from _deepwheel.ops import async_io, pin_memory, utils

from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from .values import raw

pytestmark = pytest.mark.by_system
EXAMPLE = torch.empty(0, dtype=torch.bfloat16)


def test_the_handles_share_one_list():
    pins, files = pin_memory.pin_handle(), async_io.aio_handle()
    first = pins.new_cpu_locked_tensor(1001, EXAMPLE)
    second = files.new_cpu_locked_tensor(num_elem=5, example_tenosr=EXAMPLE)
    assert (first.dtype, first.shape, first.data_ptr() % 4096) == (torch.bfloat16, (1001,), 0)
    assert all(
        each.is_pinned(tensor) for each in (pins, files) for tensor in (first, first[999:], second)
    )
    assert not pins.is_pinned(first.clone())
    assert not pins.free_cpu_locked_tensor(first[1:])
    assert files.free_cpu_locked_tensor(first)
    assert pins.free_cpu_locked_tensor_by_ptr(second.data_ptr())
    assert not pins.free_cpu_locked_tensor(first)
    assert not files.is_pinned(first)
    assert first.add_(1).eq(1).all()  # It is unlocked, and still there.
    assert pins.new_cpu_locked_tensor(0, EXAMPLE).shape == (0,)


def test_memory_goes_with_its_last_view():
    view = locked.zeros(1 << 26, torch.uint8).fill_(1)[-1:].data
    gc.collect()
    before = psutil.Process().memory_info().rss
    assert view.item() == 1
    del view
    assert before - psutil.Process().memory_info().rss > 60 << 20


@pytest.mark.parametrize(
    ("count", "error"), [(-1, ValueError), (2**64, ValueError), (1.5, TypeError)]
)
def test_bad_sizes_are_refused(count, error):
    with pytest.raises(error, match=r"num_elem is|integer"):
        locked.zeros(count, torch.uint8)


def locked_kib():
    return int(Path("/proc/self/status").read_text().partition("VmLck:")[2].split()[0])


def lock_within_and_past_the_limit():
    import resource

    resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, 1 << 16))
    if os.getuid() == 0:
        os.setuid(65534)
    small = locked.zeros(1 << 16, torch.uint8)
    assert locked_kib() == 64
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        large = [locked.zeros(1 << 20, torch.uint8) for _ in range(2)]
    assert ["ulimit -l" in str(each.message) for each in caught] == [True]
    assert all(locked.is_pinned(each) and not each.any() for each in large)
    locked.unlock(small.data_ptr())
    assert locked_kib() == 0
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
    with pytest.raises(MemoryError, match="Lower buffer_size"):
        locked.zeros(1 << 41, torch.uint8)


@linux_only
def test_a_refusal_warns_once():
    in_fresh_process(lock_within_and_past_the_limit, CUDA_VISIBLE_DEVICES="-1")


@pytest.mark.cuda
def test_torch_sees_it_pinned_on_cuda():
    values = torch.randn(1 << 24, device="cuda")
    tensor = locked.zeros(len(values), values.dtype)
    assert tensor.is_pinned()
    tensor.copy_(values, non_blocking=True)
    locked.unlock(tensor.data_ptr())  # It waits for the copy.
    assert torch.equal(tensor, values.cpu())
    assert not tensor.is_pinned()


def test_bytes_of_tensors():
    values = torch.randn(3, 4)
    cases = [values, values.t(), values[1, 2], values[:1, 1], values[:0], values[1:] > 0]
    assert [raw(each) for each in utils.cast_to_byte_tensor(cases)] == [raw(each) for each in cases]
    utils.cast_to_byte_tensor(values[1]).zero_()
    assert not values[1].any()
