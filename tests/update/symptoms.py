"""Symptom checks of the fixes that make an offloaded update fast and small."""

from unittest import mock

import torch

from . import runs


def state_precision(folder):
    runs.take_small_steps(folder, "2 cpu")


def packed_moments(folder):
    runs.reach_the_state(folder, "2 cpu")


def bucket_size(folder):
    for place in ("2", "3"):
        assert runs.engine_for(place, folder).optimizer.reduce_bucket_size < 7000


def swap_buffer_size(folder):
    """Every layer stays in use from the forward to the backward pass, as the defaults have it."""
    import deepspeed

    runs.in_small_pieces()
    config = runs.config_for("3 cpu nvme", folder)
    config["zero_optimization"]["offload_param"]["max_in_cpu"] = 0
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(9)))
    engine = deepspeed.initialize(model=model, config=config)[0]
    for _ in range(3):
        engine.backward(engine(torch.ones(16, 32)).sum())
        engine.step()


def swap_master_dtype(folder):
    from deepspeed.utils import safe_get_full_fp32_param

    runs.in_small_pieces()
    engine = runs.engine_for("3 nvme", folder, bf16=runs.BF16_MASTERS)
    safe_get_full_fp32_param(engine.module.first.weight)
    runs.assert_follows(runs.train(engine, range(runs.STEPS)), 0.08)


def light_hooks(folder):
    engine = runs.engine_for("3", folder)
    runs.train(engine, [0, 2])
    listed = torch.nn.Linear.named_parameters
    with mock.patch.object(torch.nn.Linear, "named_parameters", autospec=True) as spy:
        spy.side_effect = listed
        engine(3)
    assert not spy.called


def two_pass_update(folder):
    from _deepwheel.native import library

    for place in ("2 cpu", "3 cpu"):
        engine, calls = runs.engine_for(place, folder), library.info().optimizer_calls
        engine.backward(engine(0))
        assert library.info().optimizer_calls - calls == 6  # one for each gradient
        engine.step()
        runs.assert_follows(runs.train(engine, range(1, runs.STEPS)), 1e-4)


CHECKS = (
    state_precision,
    packed_moments,
    bucket_size,
    swap_buffer_size,
    swap_master_dtype,
    light_hooks,
    two_pass_update,
)
