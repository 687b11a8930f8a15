"""Reflow's ops, which take a step in two halves, against float64."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from _deepwheel import ops
from _deepwheel.native import library
from _deepwheel.ops import split_step

from ..support import reference
from ..support.machine import linux_only
from ..support.places import CUDA

ID, SIZE, SCALE = 1 << 20, 70_001, 48.0
LR, BETAS, EPS, DECAY = 0.05, (0.8, 0.9), 0.1, 0.2


class Split:
    """The tensors of one optimizer, and both halves of its step."""

    def __init__(self, rule, dtype=torch.bfloat16, threads=-1):
        name = "lion" if rule == "Lion" else "adam"
        self.op = op = ops.load(f"reflow_cpu_{name}")
        mode = {} if rule == "Lion" else {"adamw_mode": rule == "AdamW"}
        getattr(op, f"reflow_create_{name}")(ID, num_threads=threads, **mode)
        self._weights = getattr(op, f"reflow_{name}_update_params_halfgrad")
        self._state = getattr(op, f"reflow_{name}_update_state_halfgrad")
        self._settings = (LR, *BETAS, DECAY) if rule == "Lion" else (LR, *BETAS, EPS, DECAY, True)
        torch.manual_seed(0)
        self.master, self.grad = torch.randn(SIZE), (torch.randn(SIZE) * SCALE).to(dtype)
        self.tensors = [self.master, self.grad, *torch.zeros(1 if rule == "Lion" else 2, SIZE)]
        self.output = torch.zeros(SIZE, dtype=dtype)

    def weights(self, step=1, where=slice(None), scale=SCALE, **more):
        tensors = [each[where] for each in (*self.tensors, self.output)]
        assert self._weights(ID, step, *self._settings, *tensors, scale, **more) == 0

    def state(self, step=1, where=slice(None), **more):
        tensors = [each[where] for each in self.tensors]
        assert self._state(ID, step, *self._settings, *tensors, SCALE, **more) == 0


@pytest.mark.parametrize(
    ("rule", "dtype", "more"),
    [
        ("AdamW", torch.bfloat16, {}),
        ("Adam", torch.float16, {}),
        ("AdamW", torch.float16, {"maximize": True}),
        ("Lion", torch.bfloat16, {}),
        ("Lion", torch.float16, {}),
    ],
)
def test_both_halves_follow_float64(rule, dtype, more):
    split = Split(rule, dtype)
    exact = split.master.double()
    settings = {"lr": LR, "betas": BETAS, "weight_decay": DECAY, **more}
    if rule == "Lion":
        optimizer = reference.Lion([exact], **settings)
    else:
        optimizer = getattr(torch.optim, rule)([exact], eps=EPS, **settings)
    calls, is_clear = library.info().optimizer_calls, torch.ones(SIZE, dtype=torch.bool)
    for step in (1, 2, 3):
        split.grad.copy_(torch.randn(SIZE) * SCALE)
        exact.grad = split.grad.double() / SCALE
        if rule == "Lion":  # Its sign may flip where the argument is 0 but for rounding.
            mean = optimizer.state[exact].get("exp_avg", 0)
            is_clear &= (BETAS[0] * mean + (1 - BETAS[0]) * exact.grad).abs() > 1e-6
        optimizer.step()
        before = [each.clone() for each in split.tensors]
        split.weights(step, **more)
        torch.testing.assert_close(split.tensors, before, rtol=0, atol=0)
        split.state(step, **more)
        assert torch.equal(split.output, split.master.to(dtype))
        assert torch.equal(split.grad, before[1])
        for ours, key in zip(split.tensors[2:], ("exp_avg", "exp_avg_sq")):
            torch.testing.assert_close(ours, optimizer.state[exact][key].float())
        torch.testing.assert_close(split.master[is_clear], exact[is_clear].float())
    assert is_clear.sum() > 0.99 * SIZE
    assert library.info().optimizer_calls == calls + 6


@pytest.mark.by_system
@pytest.mark.parametrize("rule", ["AdamW", "Lion"])
def test_slices_from_several_threads_give_the_result_of_one_call(rule):
    whole, sliced = Split(rule), Split(rule)
    whole.weights()
    whole.state()

    def step(start):
        sliced.weights(where=slice(start, start + 9973))
        sliced.state(where=slice(start, start + 9973))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(step, range(0, SIZE, 9973)))
    torch.testing.assert_close(
        [*sliced.tensors, sliced.output], [*whole.tensors, whole.output], rtol=0, atol=0
    )


def threads_of_a_step(split):
    """Returns how many threads the kernel is given."""
    seen = []

    def note(*arguments):
        seen.append(torch.get_num_threads())

    with mock.patch.object(split_step, "update_one", note):
        split.state()
    return seen[0]


@pytest.mark.by_system
def test_num_threads_holds_for_the_call_alone():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert threads_of_a_step(Split("Lion", threads=1)) == 1
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def thread_ids():
    return {int(each.name) for each in Path("/proc/self/task").iterdir()}


@linux_only
def test_a_workers_team_follows_it_to_other_cores():
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        pytest.skip("needs two cores")
    split, others = Split("AdamW"), thread_ids()

    def work():
        for own in (cores[:1], cores[:2]):
            os.sched_setaffinity(0, own)
            assert threads_of_a_step(split) == len(own)
        split.state()
        [member] = thread_ids() - others - {threading.get_native_id()}
        # Two cores have no second set of two, so the member and the record are moved instead.
        os.sched_setaffinity(member, cores[:1])
        split_step.team._this_thread.cores = set(cores[:1])
        split.state()
        assert os.sched_getaffinity(member) == set(cores[:2])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_accumulation_rounds_the_exact_sum(dtype):
    total, more = torch.randn(2, SIZE).to(dtype)
    expected = (total.double() + more.double()).to(dtype)
    ops.load("reflow_cpu_adam").reflow_bf16_accumulate(total, more)
    assert torch.equal(total, expected)


def queued(split, destination, where):
    stream = torch.cuda.Stream() if destination.is_cuda else None
    work = split.op.ReadyWork(destination, stream, 1000)
    split.weights(where=where, ready_work=work, destination_offset=where.start)
    return work


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("rule", ["AdamW", "Lion"])
def test_queued_work_reaches_its_destination_when_it_runs(rule, device):
    direct, split = Split(rule), Split(rule)
    destination, ranges = split.output.to(device, copy=True), [slice(3, 2500), slice(9000, 9100)]
    first, second = (queued(split, destination, where) for where in ranges)
    assert not split.output.any()
    first.run(iter([second, None]).__next__)
    if device != "cpu":
        torch.cuda.synchronize()
    for where in ranges:
        direct.weights(where=where)
    assert direct.output.any()
    assert torch.equal(destination.cpu(), direct.output)


def test_cancelled_work_stops_with_its_successors():
    split = Split("AdamW")
    destination = split.output.clone()
    first, second = (queued(split, destination, slice(at, at + 2000)) for at in (0, 2000))
    first.run(lambda: first.cancel() or second)
    assert destination[1000:2000].any()
    assert not destination[2000:].any()
    with pytest.raises(RuntimeError, match="has started"):
        split.weights(ready_work=first)


@pytest.mark.parametrize("rule", ["AdamW", "Lion"])
def test_bad_arguments_are_refused(rule):
    split = Split(rule)
    with pytest.raises(ValueError, match="combined_scale is 0"):
        split.weights(scale=0)
    with pytest.raises(ValueError, match="10 values at 5 do not fit"):
        queued(split, split.output[:14], slice(5, 15))
    with pytest.raises(TypeError, match=r"destination is torch\.float16"):
        queued(split, split.output.half(), slice(5, 15))
    getattr(split.op, f"reflow_destroy_{rule[:4].lower()}")(ID)
    with pytest.raises(ValueError, match=f"optimizer_id {ID} does not exist"):
        split.state()
