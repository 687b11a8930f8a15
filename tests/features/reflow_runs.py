"""What Reflow must do outside the training grid, and the symptom checks of its fixes."""

import os
import threading
import warnings
from unittest import mock

import pytest
import torch

from ..training.runs import join
from . import reflow_grid
from .networks import OFFLOAD, batch, engine_for, train, weights_of
from .reflow_grid import LION, cell

ADAM = {"type": "AdamW", "params": {"lr": 0.01, "eps": 0.01, "weight_decay": 0.1}}


def engine_with(reflow, optimizer=ADAM, *, dtype="bf16", zero=OFFLOAD, **more):
    """`reflow` is that block, or None for plain offload."""
    block = {} if reflow is None else {"reflow": reflow}
    zero = {"stage": 3, "reduce_bucket_size": 100, **zero, **block}
    return engine_for(optimizer, zero, dtype=dtype, **more)


def backward(engine, step):
    engine.backward(engine(batch(step).to(engine.device)))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def equals_plain_offload(loop, optimizer=ADAM, reflow=None, **settings):
    """Runs `loop(engine)` and one more step both ways. That step shows the optimizer's state."""
    found = []
    for block in (None, reflow or {}):
        engine = engine_with(block, optimizer, **settings)
        loop(engine)
        found.append([weights_of(engine), train(engine, [9])])
        engine.destroy()
    assert_same(*found)


def three_steps(engine):
    train(engine, range(3))


def _after_backward(change):
    def loop(engine):
        train(engine, [0])
        backward(engine, 1)
        change(engine)
        engine.step()

    return loop


@_after_backward
def change_the_rate(engine):
    for group in engine.optimizer.param_groups:
        group["lr"] *= 3


@_after_backward
def change_a_weight(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(weight := engine.module.down.weight, modifier_rank=0):
        weight.data.mul_(2)


@_after_backward
def set_a_moment(engine):
    from deepspeed.utils import safe_set_full_optimizer_state

    safe_set_full_optimizer_state(engine.module.down.weight, torch.ones(7, 13), "exp_avg")


@_after_backward
def set_a_gradient(engine):
    from deepspeed.utils import safe_set_local_grad

    safe_set_local_grad(engine.module.down.weight, torch.ones(7 * 13, device=engine.device))


@_after_backward
def evaluate_and_go_on(engine):
    with torch.no_grad():
        engine(batch(5).to(engine.device))
    backward(engine, 2)


@_after_backward
def take_the_boundary_back(engine):
    engine.set_gradient_accumulation_boundary(False)
    backward(engine, 2)
    engine.set_gradient_accumulation_boundary(True)


@_after_backward
def drop_the_gradients(engine):
    engine.optimizer.zero_grad()
    backward(engine, 2)


def freeze_for_a_while(engine):
    for step in range(4):
        engine.module.middle.requires_grad_(step % 2 == 1)
        train(engine, [step])


LOOPS = (
    *(change_the_rate, change_a_weight, set_a_moment, set_a_gradient, evaluate_and_go_on),
    *(take_the_boundary_back, drop_the_gradients, freeze_for_a_while),
)


def follow_unusual_loops():
    for loop in LOOPS:
        equals_plain_offload(loop)
    equals_plain_offload(three_steps, managed_gradient_accumulation=False)
    for each in (ADAM, LION):
        equals_plain_offload(three_steps, {**each, "params": {**each["params"], "maximize": True}})


def overlap_backward():
    """The kernel runs on a worker before step(), which then only stores the state."""
    from _deepwheel.ops import split_step

    engine, calls = engine_with({}), []
    update_one, before = split_step.update_one, weights_of(engine)

    def noting(*arguments):
        calls.append(threading.current_thread().name)
        update_one(*arguments)

    with mock.patch.object(split_step, "update_one", noting):
        backward(engine, 0)
        engine.optimizer._bucketwise_drain_enq_executor()
        for future in engine.optimizer._bucketwise_inflight_futures:
            future.result()
    assert calls
    assert all(name.startswith("reflow_optimizer") for name in calls)
    assert_same(weights_of(engine), before)
    engine.destroy()


def send_in_chunks():
    """After clipping, large ranges go to the GPU through the op's ReadyWork."""
    from _deepwheel.ops.split_step import ReadyWork
    from deepspeed.runtime.reflow import reflow_utils

    def trained(is_pinned):
        offload = {"device": "cpu", "pin_memory": is_pinned}
        zero = {"offload_optimizer": offload, "reduce_bucket_size": 10**6}
        engine = engine_with({"h2d_chunk_size_mib": 1}, zero=zero, width=750, gradient_clipping=0.1)
        found = train(engine, [0])
        engine.destroy()
        return found

    cores = sorted(os.sched_getaffinity(0))
    shared = (len(cores), cores, [cores], cores, cores)  # It takes a worker with two cores.
    with (
        mock.patch.object(reflow_utils, "plan_cpu_core_layout", return_value=shared),
        mock.patch.object(ReadyWork, "run", autospec=True, side_effect=ReadyWork.run) as run,
    ):
        expected = trained(is_pinned=False)
        assert not run.called
        assert_same(trained(is_pinned=True), expected)
    assert run.called or len(cores) == 1


def exchange_checkpoints(folder):
    """A run that changes between Reflow and plain offload at each checkpoint loses nothing."""
    for optimizer in (ADAM, LION):
        expected = train(engine_with(None, optimizer), range(3))
        for step, block in enumerate(({}, None, {})):
            engine = engine_with(block, optimizer, seed=step)
            if step:
                engine.load_checkpoint(folder / optimizer["type"])
            found = train(engine, [step])
            engine.save_checkpoint(folder / optimizer["type"])
            engine.destroy()
        assert_same(found, expected)


def resume_lion_from_a_universal_checkpoint(folder):
    from deepspeed.checkpoint import ds_to_universal

    engine = engine_with({}, LION)
    train(engine, [0])
    engine.save_checkpoint(folder, "saved")
    folders = ["--input_folder", str(folder / "saved"), "--output_folder", str(folder / "whole")]
    workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    with mock.patch("sys.argv", ["ds_to_universal", *folders, *workers]):
        ds_to_universal.main(ds_to_universal.parse_arguments())
    resumed = engine_with({}, LION, seed=1, checkpoint={"load_universal": True})
    resumed.load_checkpoint(folder, "whole")
    assert_same(train(resumed, [1]), train(engine, [1]))


def refuse_what_cannot_run():
    def amsgrad(groups):
        return torch.optim.AdamW(groups, amsgrad=True)

    def decoupled(groups):
        return torch.optim.Adam(groups, weight_decay=0.1, decoupled_weight_decay=True)

    for words, settings in {
        "no amsgrad": {"optimizer": amsgrad},
        "use torch.optim.AdamW": {"optimizer": decoupled},
        "cannot remap the client optimizer SGD": {"optimizer": torch.optim.SGD},
        "FP16 or BF16": {"dtype": "fp32"},
        "grad_accum_dtype": {"data_types": {"grad_accum_dtype": "fp32"}},
    }.items():
        with pytest.raises(Exception, match=words):
            engine_with({}, **settings)
    with (
        mock.patch.dict(os.environ, REFLOW_SINGLE_GRAD_BUFFER="1"),
        pytest.raises(ValueError, match="Unset it"),
    ):
        engine_with({})


def refuse_different_layers(folder):
    """Each rank's gradient is for another layer of the same size."""
    engine = engine_with({}, zero={**OFFLOAD, "reduce_bucket_size": 10_000}, width=7)
    network = engine.module
    skipped = (network.middle, network.down)[torch.distributed.get_rank()]
    skipped.register_forward_hook(lambda layer, inputs, output: inputs[0])
    backward(engine, 0)
    with pytest.raises(RuntimeError, match="The ranks ran different layers"):
        engine.step()


def place_threads():
    cores = os.sched_getaffinity(0)
    engine = engine_with({})
    assert (os.sched_getaffinity(0) == cores) == (engine.device.type == "cpu" or len(cores) == 1)
    engine.destroy()
    engine = engine_with({"pin_main_thread": True, "main_thread_cores": 1})
    assert os.sched_getaffinity(0) == {min(cores)}
    engine.destroy()
    assert os.sched_getaffinity(0) == cores
    each_task = {"bucketwise_worker_affinity": "task", "bucketwise_cores_per_worker": 1}
    equals_plain_offload(three_steps, reflow={**each_task, "state_update_cores": 1})


def run_on_this_system():
    equals_plain_offload(three_steps, reflow={"num_threads": 1}, parts=3)
    # torch 2.1 has no float16 matmul on the CPU.
    dtype = "fp16" if torch.__version__ >= "2.2" else "bf16"
    equals_plain_offload(freeze_for_a_while, LION, dtype=dtype)
    if hasattr(os, "sched_setaffinity"):
        return
    for name, value in (("pin_main_thread", True), ("state_update_cores", 2)):
        with pytest.raises(ValueError, match=f"reflow.{name} .* only on Linux"):
            engine_with({name: value})


def reflow_anywhere(folder):
    join(folder)
    for name in ("sched_getaffinity", "sched_setaffinity"):  # which Windows lacks
        vars(os).pop(name, None)
    run_on_this_system()


def reflow_optimizer(folder):
    kept = cell(optimizer="AdamW", scheduler="kept", groups="one empty", resume="whole")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*before `optimizer.step")
        reflow_grid.as_one_rank({"torch": [kept]}, folder)


def reflow_previews(folder):
    reflow_grid.as_one_rank({"torch": [cell(accumulation="two backwards")]}, folder)


def reflow_step(folder):
    idle = cell(weights="idle", event="scale grows", resume="load_state_dict")
    reflow_grid.as_one_rank({"torch": [idle]}, folder)


CHECKS = (reflow_anywhere, reflow_optimizer, reflow_previews, reflow_step)
