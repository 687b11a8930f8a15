"""Pinned memory and CUDA graphs are released, but never during a program's graph capture."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from _deepwheel.native.abi import Function
from _deepwheel.native.files import locked
from _deepwheel.native.rowwise import map_dense_rows
from _deepwheel.ops.pin_memory import pin_handle

from ..inference.models import both, generate, tokens
from ..support import emulator

pytestmark = [pytest.mark.cuda, pytest.mark.needs_simulation]


@pytest.fixture(autouse=True)
def _nothing_is_waiting():
    gc.collect()
    call_an_op()


def call_an_op(device="cuda"):
    map_dense_rows(torch.empty(1, device=device), Function.RELU)


def is_registered(address):
    return emulator.load().emulator_is_registered(ctypes.c_void_p(address))


@contextmanager
def unbroken_capture():
    stream = torch.cuda.Stream()
    emulator.load().emulator_begin_capture(ctypes.c_void_p(stream.cuda_stream))
    try:
        with torch.cuda.stream(stream):
            assert torch.cuda.is_current_stream_capturing()
            yield
    finally:
        assert emulator.load().emulator_end_capture() == 0, "The capture was broken."


class Swapper:
    """Frees its buffer in __del__, as DeepSpeed's do."""

    def __init__(self):
        self.buffer = locked.zeros(9, torch.uint8)

    def __del__(self):
        pin_handle().free_cpu_locked_tensor(self.buffer)


def pinned_tensor():
    address = (tensor := locked.zeros(9, torch.uint8)).data_ptr()
    return [tensor], lambda: is_registered(address)


def swapper():
    address = (owner := Swapper()).buffer.data_ptr()
    return [owner], lambda: is_registered(address)


def injected_model():
    before = emulator.load().emulator_live_graphs()
    with torch.device("cuda"), torch.no_grad():
        model = both("gpt2")[1]
        generate(model, tokens(1, 2), 4)
    return [model], lambda: emulator.load().emulator_live_graphs() > before


def by_dropping(owners):
    owners.clear()
    gc.collect()


def by_another_threads_collection(owners):
    gc.disable()
    try:
        cycle = [owners.pop()]
        cycle.append(cycle)
        del cycle
        with ThreadPoolExecutor(1) as pool:
            pool.submit(gc.collect).result()
    finally:
        gc.enable()


@pytest.mark.parametrize("let_go", [by_dropping, by_another_threads_collection])
@pytest.mark.parametrize("make", [pinned_tensor, swapper, injected_model])
@pytest.mark.parametrize("next_device", ["cuda", "cpu"])
def test_a_release_waits_for_the_end_of_a_capture(make, let_go, next_device):
    owners, is_held = make()
    with unbroken_capture():
        let_go(owners)
        call_an_op()
    assert is_held()
    call_an_op(next_device)
    assert not is_held()


def test_outside_a_capture_a_release_is_immediate():
    freed, dropped = locked.zeros(9, torch.uint8), locked.zeros(9, torch.uint8)
    addresses = freed.data_ptr(), dropped.data_ptr()
    assert all(map(is_registered, addresses))
    assert locked.unlock(addresses[0])
    del dropped
    assert not any(map(is_registered, addresses))
    assert emulator.load().emulator_context_depth() == 0


def test_memory_that_the_driver_refuses_or_is_not_offered_is_still_locked(monkeypatch):
    emulator.load().emulator_fail_once(b"cuMemHostRegister", 2)
    with pytest.warns(RuntimeWarning, match="slower, but correct"):
        refused = locked.zeros(9, torch.uint8)
    monkeypatch.setenv("DS_PIN_MEMORY_REGISTER_DEVICE", " Off")
    for each in (refused, locked.zeros(9, torch.uint8)):
        assert locked.is_pinned(each)
        assert not is_registered(each.data_ptr())
