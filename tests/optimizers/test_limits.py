"""Threads, forks, memory and very large tensors."""

import mmap
import os
import signal
import threading

import psutil
import pytest
import torch
from _deepwheel.native import threads

from ..support.machine import linux_only
from .kinds import CPU_ADAM, CPU_KINDS, FUSED_KINDS, FUSED_LAMB, Pair, native_calls, parameter

pytestmark = pytest.mark.by_system
GIB = 1 << 30


@pytest.fixture(autouse=True)
def _reader():
    """Once is enough for these."""


@pytest.fixture(params=CPU_KINDS + FUSED_KINDS, ids=lambda kind: kind.name)
def kind(request):
    """These concern the CPU alone."""
    return request.param


def test_torchs_own_threads_do_the_work():
    pair = Pair(CPU_ADAM, [parameter(1 << 20)])
    pair.step_reference()  # starts torch's threads
    before = psutil.Process().num_threads()
    pair.ours.step()
    pair.check()
    assert threads.thread_source() is not threads.OWN_POOL
    assert psutil.Process().num_threads() <= before


def test_our_pool_where_torch_has_no_openmp(kind, monkeypatch):
    monkeypatch.setattr(threads, "thread_source", lambda: threads.OWN_POOL)
    pair = Pair(kind, [parameter(200_000)])
    pair.train(2)
    pair.check()


def test_steps_from_several_python_threads():
    pairs = [Pair(CPU_ADAM, [parameter(100_000)]) for _ in range(3)]
    workers = [threading.Thread(target=pair.ours.step) for pair in pairs]
    with native_calls(3):
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    for pair in pairs:
        pair.step_reference()
        pair.check()


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("generations", [1, 2])
def test_a_step_after_fork(generations):
    pair = Pair(CPU_ADAM, [parameter(1 << 19)])
    pair.step()
    for _ in range(generations):
        pair.step_reference()

    def step_in_child(remaining):
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        status = 1
        try:
            signal.alarm(20)
            pair.ours.step()
            # numpy, since torch's own parallel loops hang here.
            error = abs(pair.params[0].detach().numpy() - pair.twins[0].numpy()).max()
            status = 0 if (step_in_child(remaining - 1) if remaining else error < 1e-5) else 1
        finally:
            os._exit(status)

    assert step_in_child(generations - 1)


@linux_only
def test_a_step_allocates_nothing_like_its_parameters(kind):
    def peak_bytes():
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

    optimizer = kind.make([parameter(1 << 24, dtype=torch.bfloat16)])
    optimizer.step()
    with open("/proc/self/clear_refs", "w") as reset:  # noqa: PTH123
        reset.write("5")
    before = peak_bytes()
    optimizer.step()
    assert peak_bytes() - before < 2 << 20


@linux_only
@pytest.mark.skipif(psutil.virtual_memory().available < 15 * GIB, reason="needs 15 GiB of memory")
def test_past_two_to_the_31_values():
    size = 2**31 + 77
    places = torch.tensor([0, 76, 2**30, 2**31 - 1, 2**31, size - 1])
    small = parameter(len(places), dtype=torch.bfloat16)
    large = torch.zeros(size, dtype=torch.bfloat16)
    # Never written but for six values, so its pages take no memory.
    large.grad = torch.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), dtype=torch.bfloat16)
    large[places], large.grad[places] = small.detach(), small.grad

    # LAMB runs both kernels. The zeros add nothing to its norms.
    pair = Pair(FUSED_LAMB, [small])
    pair.step_reference()
    with native_calls(1):
        FUSED_LAMB.make([large]).step()
    small.data = large[places]
    pair.check()
