"""Checks of less common settings and arguments, most of them across a checkpoint."""

import os
from unittest import mock

import pytest
import torch
from torch import nn

from ..support.releases import is_release
from . import runs

ADAM = {"lr": 0.05, "eps": 0.01, "weight_decay": 0.5}


def groups(model):
    weights, biases = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    return [{"params": weights}, {"params": biases, "lr": 0.02}]


def adam(model):
    return torch.optim.Adam(groups(model), **ADAM)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def assert_resumes(folder, start, start_again=None):
    """Compares with Adam under a schedule. `start` makes an engine from a model."""
    engine = start(runs.seeded())
    runs.train(engine, range(2))
    engine.save_checkpoint(str(folder), "step[2]" if "[" in folder.name else "saved")
    engine = (start_again or start)(runs.layers())
    engine.load_checkpoint(str(folder))
    runs.train(engine, [2, 3])

    plain = runs.seeded()
    scheduler = halving(optimizer := adam(plain))
    for step in range(4):
        runs.train_plain(plain, [step], optimizer=optimizer)
        scheduler.step()
    runs.assert_same_weights(engine, plain)


def starter(settings, optimizer=adam):
    return lambda model: runs.engine_for(model, settings, optimizer, lr_scheduler=halving)


def cpu_adam(model):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(groups(model), adamw_mode=False, **ADAM)


def offload_ratio(folder):
    if is_release("<0.13.2") and os.environ["DS_ACCELERATOR"] == "cpu":
        pytest.skip("needs a GPU on this release")
    zero = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}, "sub_group_size": 5}

    def start(model):
        engine = starter(runs.config(3, zero), cpu_adam)(model)
        places = engine.optimizer.subgroup_to_device
        if engine.device.type == "cpu":  # By another name, the CPU passes for a GPU.
            places.update(dict.fromkeys(list(places)[::2], "cpu:0"))
        assert len(set(places.values())) == 2
        return engine

    assert_resumes(folder, start)


def resume_elastically(folder):
    elastic, offload = {"elastic_checkpoint": True}, {"offload_optimizer": {"device": "cpu"}}
    assert_resumes(folder / "1", starter(runs.config(1, elastic)))
    assert_resumes(folder / "2", starter(runs.config(2, {**elastic, **offload}), cpu_adam))
    assert_resumes(folder / "3", starter(runs.config(2, elastic)), starter(runs.config(2)))


def elastic_state(folder):
    runs.on_two_ranks(resume_elastically, folder / "two")
    resume_elastically(folder / "one")


def own_cpu_lion(folder):
    from deepspeed.ops.lion import DeepSpeedCPULion

    zero = {"offload_optimizer": {"device": "cpu"}}
    settings = runs.config(2, zero, zero_force_ds_cpu_optimizer=True)
    engine = runs.engine_for(
        runs.seeded(), settings, lambda model: DeepSpeedCPULion(model.parameters(), lr=0.01)
    )
    runs.train(engine, [0])
    runs.plain_backward(plain := runs.seeded(), 0)
    for each in plain.parameters():  # Lion's first step
        each.data -= 0.01 * each.grad.sign()
    runs.assert_same_weights(engine, plain)


def bracket_paths(folder):
    for stage in (0, 2, 3):
        assert_resumes(folder / f"run[{stage}]", starter(runs.config(stage)))


def bracket_layers(folder):
    from deepspeed.pipe import PipelineModule

    runs.engine_for(runs.layers(), runs.config())  # It starts the process group.
    saved, loaded = (PipelineModule([nn.Linear(2, 2)], num_stages=1) for _ in range(2))
    engine = runs.engine_for(saved, runs.config())
    engine.save_checkpoint(str(folder / "run[1]"))
    runs.engine_for(loaded, runs.config()).load_checkpoint(str(folder / "run[1]"))
    torch.testing.assert_close(runs.weights(loaded), runs.weights(saved), rtol=0, atol=0)


class Hollow(nn.Module):
    """Has matrices with no elements, as a LoRA adapter does once it is pruned to rank 0."""

    def __init__(self):
        super().__init__()
        self.body = runs.layers()
        self.down = nn.Parameter(torch.zeros(runs.WIDTH, 0))
        self.up = nn.Parameter(torch.zeros(0, runs.WIDTH))

    def forward(self, inputs):
        return self.body(inputs) + inputs @ self.down @ self.up


def train_hollow(folder, stage, more):
    settings = runs.config(stage, **more)
    engine = runs.engine_for(runs.seeded(Hollow), settings)
    runs.train(engine, range(2))
    engine.save_checkpoint(str(folder))
    (engine := runs.engine_for(Hollow(), settings)).load_checkpoint(str(folder))
    runs.train(engine, [2])
    plain = runs.train_plain(runs.seeded(Hollow), range(3))
    runs.assert_same_weights(engine, plain, 0.01 if "bf16" in more or "fp16" in more else 1e-5)


def empty_gradients(folder):
    runs.on_two_ranks(train_hollow, folder, 2, runs.FP16)


def empty_weights(folder):
    runs.on_two_ranks(train_hollow, folder / "two", 3, runs.FP16)
    train_hollow(folder / "one", 3, {})


def empty_shapes(folder):
    unflatten = torch._C._nn.unflatten_dense_tensors

    def as_older_torch(flat, tensors):
        return [each if each.numel() else flat.new_empty(0) for each in unflatten(flat, tensors)]

    with mock.patch.object(torch._C._nn, "unflatten_dense_tensors", as_older_torch):
        train_hollow(folder / "2", 2, {})
        train_hollow(folder / "1", 1, {**runs.BF16, "data_types": {"grad_accum_dtype": "fp32"}})


class Mixed(nn.Linear):
    def __init__(self):
        super().__init__(runs.WIDTH, runs.WIDTH)
        self.levels = nn.Parameter(torch.arange(runs.WIDTH, dtype=torch.int8), requires_grad=False)

    def forward(self, inputs):
        return super().forward(inputs) + self.levels


def train_mixed():
    engine = runs.engine_for(runs.seeded(Mixed), runs.config(3))
    runs.train(engine, range(3))
    expected = runs.weights(runs.train_plain(runs.seeded(Mixed), range(3)))
    torch.testing.assert_close(runs.weights(engine.module), expected)


def zero3_dtypes(folder):
    runs.on_two_ranks(train_mixed)


CHECKS = (
    zero3_dtypes,
    empty_shapes,
    empty_gradients,
    empty_weights,
    offload_ratio,
    elastic_state,
    own_cpu_lion,
    bracket_paths,
    bracket_layers,
)
