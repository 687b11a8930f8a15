"""Checks of how gradients are summed and averaged under less common settings."""

import contextlib
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import runs


def divide_first():
    for stage, contiguous, factor in ((3, True, 2), (3, False, 2), (3, True, 4), (2, True, 2)):
        zero = {"reduce_scatter": False, "contiguous_gradients": contiguous}
        settings = runs.config(stage, zero, gradient_predivide_factor=factor)
        runs.assert_trains_like_torch(runs.layers, settings, steps=2)


def predivide(folder):
    runs.on_two_ranks(divide_first)


def zero3_buckets(folder):
    runs.assert_trains_like_torch(runs.layers, runs.config(3, {"reduce_scatter": False}))


def send_in_half():
    settings = runs.config(2, {"reduce_bucket_size": 10}, communication_data_type="fp16")
    engine = runs.engine_for(runs.seeded(), settings)
    runs.train(engine, range(3))
    runs.assert_same_weights(engine, runs.train_plain(runs.seeded(), range(3)), 1e-4)


def large_gradients(folder):
    runs.on_two_ranks(send_in_half)


def train_one_number():
    def build():
        return nn.Sequential(*runs.layers(), nn.Linear(runs.WIDTH, 1))

    def optimizer(model):
        *rest, last = model.parameters()
        return torch.optim.SGD([{"params": rest}, {"params": [last]}], runs.RATE)

    engine = runs.engine_for(runs.seeded(build), runs.config(2), optimizer)
    runs.train(engine, range(2))
    runs.assert_same_weights(engine, runs.train_plain(runs.seeded(build), range(2)))


def small_groups(folder):
    runs.on_two_ranks(train_one_number)


def overlap(folder):
    """With stand-in streams: a buffer is busy from its reduction until the main stream waits."""
    from deepspeed.accelerator import get_accelerator

    def build():
        return nn.Sequential(*(nn.Linear(runs.WIDTH, runs.WIDTH, bias=False) for _ in range(6)))

    settings = runs.config(2, {"overlap_comm": True, "reduce_bucket_size": 30})
    engine = runs.engine_for(runs.seeded(build), settings)
    zero, main, busy, clashes = engine.optimizer, mock.Mock(), set(), []
    zero.reduction_stream = mock.Mock()
    main.wait_stream = lambda other: other is zero.reduction_stream and busy.clear()
    average, add = zero.average_tensor, zero.reduce_independent_p_g_buckets_and_remove_grads

    def noting_average(tensor, *rest):
        average(tensor, *rest)
        busy.add(tensor.untyped_storage().data_ptr())

    def noting_add(param, *rest):
        add(param, *rest)
        clashes.append(param.grad.untyped_storage().data_ptr() in busy)

    zero.average_tensor = noting_average
    zero.reduce_independent_p_g_buckets_and_remove_grads = noting_add
    with mock.patch.multiple(
        get_accelerator(),
        create=True,
        is_synchronized_device=lambda: False,
        resolves_data_dependency=lambda: False,
        current_stream=lambda: main,
        stream=lambda stream: contextlib.nullcontext(),
    ):
        runs.backward(engine, 0)
    assert clashes == [False] * 6
    engine.step()
    runs.assert_same_weights(engine, runs.train_plain(runs.seeded(build), [0]))


def old_overlap(folder):
    overlap(folder)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared = (nn.Linear(runs.WIDTH, runs.WIDTH) for _ in range(2))

    def forward(self, inputs):
        hidden = self.first(inputs)
        return sum(
            checkpoint(self.shared, each, use_reentrant=True) for each in (hidden, -hidden / 2)
        )


def immediate_sums(folder):
    more = {"data_types": {"grad_accum_dtype": "fp32"}, "gradient_accumulation_steps": 2}
    settings = runs.config(1, bf16={"enabled": True, "immediate_grad_update": True}, **more)
    engine = runs.engine_for(runs.seeded(Twice), settings)
    runs.train(engine, [0, 0, 1, 1])
    runs.assert_same_weights(engine, runs.train_plain(runs.seeded(Twice), range(2)), 0.004)


CHECKS = (
    zero3_buckets,
    predivide,
    large_gradients,
    small_groups,
    overlap,
    old_overlap,
    immediate_sums,
)
