"""The `zenflow_adam_*` functions of cpu_adam."""

import multiprocessing
import os
import sys

import pytest
import torch
from _deepwheel import ops

ID = 1 << 21  # clear of the ids that DeepSpeed hands out
GROUPS = [(0.1, 0.9, 0.99, 1e-3, 0.1, 1), (0.02, 0.5, 0.9, 1e-2, 0.0, 0)]
SETTINGS = list(zip(*GROUPS))


@pytest.fixture
def op():
    module = ops.load("cpu_adam")
    module.create_adam(ID)
    yield module
    module.destroy_adam(ID)


def control_block(op, groups):
    control = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8).share_memory_()
    op.zenflow_adam_ctrl_init(control.data_ptr(), groups)
    return control


def serve(groups, control):
    op = ops.load("cpu_adam")
    op.create_adam(0)
    core = min(os.sched_getaffinity(0)) if sys.platform == "linux" else 0
    handle = op.zenflow_adam_create(0, [core])
    for param, grad0, grad1, stale in groups:
        moments = torch.zeros(4, len(param))
        op.zenflow_adam_register_group(handle, param, grad0, grad1, *moments, stale)
    op.zenflow_adam_run_worker(handle, control.data_ptr())
    op.zenflow_adam_destroy(handle)


def adamw(param, grad, moments, step, settings):
    lr, beta1, beta2, eps, decay, is_corrected = settings
    mean, square = moments
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad**2, 1 - beta2)
    if is_corrected:
        mean, square = mean / (1 - beta1**step), square / (1 - beta2**step)
    param -= lr * (decay * param + mean / (square.sqrt() + eps))


@pytest.mark.by_system
def test_a_spawned_worker_takes_each_step(op):
    groups = [list(torch.randn(4, size).share_memory_()) for size in (1000, 37)]
    expected = [group[0].double() for group in groups]
    moments = [torch.zeros(2, 2, len(each), dtype=torch.float64) for each in expected]
    control = control_block(op, len(groups))
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(groups, control), daemon=True
    )
    process.start()
    address = control.data_ptr()
    for step, side in enumerate((0, 1, 1, 0), 1):
        assert not op.zenflow_adam_wait(address, 0.01)
        grads = [group[1 + side].normal_() for group in groups]
        op.zenflow_adam_submit(address, side, step, *SETTINGS)
        while not op.zenflow_adam_wait(address, 1):
            assert process.is_alive()
        for at, (param, _, _, stale) in enumerate(groups):
            adamw(expected[at], grads[at].double(), moments[at][side], step, GROUPS[at])
            torch.testing.assert_close(param, expected[at].float())
            assert torch.equal(stale, param)
    op.zenflow_adam_ctrl_exit(address)
    process.join(120)
    assert process.exitcode == 0


def test_a_workers_failure_reaches_the_trainer(op):
    control, handle = control_block(op, 2), op.zenflow_adam_create(ID, [])
    op.zenflow_adam_submit(control.data_ptr(), 0, 1, *SETTINGS)
    with pytest.raises(ValueError, match="for 2 groups, but 0 are registered"):
        op.zenflow_adam_run_worker(handle, control.data_ptr())
    with pytest.raises(RuntimeError, match="worker failed"):
        op.zenflow_adam_wait(control.data_ptr(), 60)
    op.zenflow_adam_destroy(handle)


def test_wrong_calls_are_refused(op):
    control, handle = control_block(op, 2), op.zenflow_adam_create(ID, [])
    address, tensors = control.data_ptr(), list(torch.zeros(7, 5))
    for function, arguments, cause in (
        (op.zenflow_adam_create, (ID + 1, []), "create_adam"),
        (op.zenflow_adam_ctrl_init, (address, 1025), "1024 groups"),
        (op.zenflow_adam_ctrl_exit, (0,), "not the address"),
        (op.zenflow_adam_submit, (address, 2, 1, *SETTINGS), "now_state"),
        (op.zenflow_adam_submit, (address, 0, 1, [0.1], *SETTINGS[1:]), "lr has 1 values"),
        (op.zenflow_adam_register_group, (handle, *tensors, torch.zeros(4)), "stale has 4"),
        (op.zenflow_adam_register_group, (-1, *tensors, None), "zenflow_adam_create"),
    ):
        with pytest.raises(ValueError, match=cause):
            function(*arguments)
    op.zenflow_adam_submit(address, 0, 1, *SETTINGS)
    with pytest.raises(RuntimeError, match="not finished"):
        op.zenflow_adam_submit(address, 0, 2, *SETTINGS)
    op.zenflow_adam_destroy(handle)
