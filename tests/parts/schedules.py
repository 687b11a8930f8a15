"""Checks of the learning-rate schedules and of the loss scale, against their formulas."""

import math
import random

import pytest
import torch

from . import runs

RATES = (0.1, 0.02)


def rates_of(name, steps, **settings):
    """Returns each group's learning rate in each of the first steps."""
    from deepspeed.runtime import lr_schedules

    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in RATES]
    optimizer = torch.optim.Adam(groups)
    schedule, rates = getattr(lr_schedules, name)(optimizer, **settings), []
    for _ in range(steps):
        rates.append([group["lr"] for group in optimizer.param_groups])
        schedule.step()
    return rates


def warmup_start(folder):
    from deepspeed.runtime import lr_schedules

    bounds = {"warmup_min_lr": [0.001, 0.002], "warmup_max_lr": 0.1, "warmup_num_steps": 4}
    assert rates_of("WarmupLR", 1, **bounds) == [[0.001, 0.002]]
    assert rates_of("WarmupDecayLR", 1, total_num_steps=9, **bounds) == [[0.001, 0.002]]
    if hasattr(lr_schedules, "WarmupCosineLR"):
        rates = rates_of("WarmupCosineLR", 5, total_num_steps=9, warmup_num_steps=4)
        assert rates[0] == [0, 0]
        assert rates[4] == pytest.approx(RATES)


def warmup_groups(folder):
    assert rates_of("WarmupLR", 6, warmup_num_steps=3)[-1] == pytest.approx(RATES)


def cosine_end(folder):
    generator = random.Random(0)
    for _ in range(30):
        warmup, decay = generator.randint(2, 6), generator.randint(0, 6)
        settings = {"total_num_steps": warmup + decay, "warmup_num_steps": warmup}
        rates = rates_of("WarmupCosineLR", 30, cos_min_ratio=0.25, **settings)
        for step, found in enumerate(rates[warmup + 1 :], start=1):
            progress = min(step / max(decay, 1), 1)
            ratio = 0.25 + 0.75 * math.cos(progress * math.pi / 2) ** 2
            assert found == pytest.approx([rate * ratio for rate in RATES])


def one_cycle(folder):
    generator = random.Random(0)
    for _ in range(50):
        up, down, up_stairs, down_stairs = (generator.randint(1, 12) for _ in range(4))
        rates = rates_of(
            "OneCycle",
            up + down + 1,
            cycle_min_lr=[0, 1],
            cycle_max_lr=[1, 3],
            cycle_max_mom=[0.9, 0.95],
            cycle_first_step_size=up,
            cycle_second_step_size=down,
            cycle_first_stair_count=up_stairs,
            cycle_second_stair_count=down_stairs,
        )
        heights = [step * up_stairs // up / up_stairs for step in range(up + 1)]
        heights += [left * down_stairs // down / down_stairs for left in reversed(range(down))]
        assert rates == [pytest.approx([each, 1 + 2 * each]) for each in heights]
    with pytest.raises(ValueError, match="cycle_max_lr"):
        rates_of("OneCycle", 1, cycle_min_lr=0, cycle_max_lr=[1, 2, 3])


def torch_schedulers(folder):
    scheduler = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    engine = runs.engine_for(runs.seeded(), runs.config(2, scheduler=scheduler))
    runs.train(engine, range(3))
    plain = runs.seeded()
    for step in range(3):
        optimizer = torch.optim.SGD(plain.parameters(), lr=runs.RATE / 2**step)
        runs.train_plain(plain, [step], optimizer=optimizer)
    runs.assert_same_weights(engine, plain)


def scale_defaults(folder):
    engine = runs.engine_for(runs.seeded(), runs.config(2, fp16={"enabled": True}))
    assert engine.optimizer.loss_scale == 2**16


def hysteresis(folder):
    def loss(model, inputs, step):
        return runs.squared(model, inputs, step) * (math.inf if step in (0, 2, 3) else 1)

    for consecutive, expected in ((False, [16, 16, 8, 4]), (True, [16, 16, 16, 8])):
        fp16 = {**runs.FP16["fp16"], "hysteresis": 2, "consecutive_hysteresis": consecutive}
        scales = []
        for step in range(4):  # Resuming before each step shows that the count is saved.
            engine = runs.engine_for(runs.seeded(), runs.config(fp16=fp16))
            if step:
                engine.load_checkpoint(str(folder))
            runs.train(engine, [step], loss)
            engine.save_checkpoint(str(folder))
            scales.append(
                getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale
            )
        assert scales == expected


CHECKS = (
    *(warmup_start, warmup_groups, cosine_end, one_cycle, torch_schedulers),
    *(scale_defaults, hysteresis),
)
