"""Checks `torch_autocast` against torch's own autocast and GradScaler."""

import torch
from torch import nn

from . import runs

STEPS, STEP_OF_OVERFLOW, STEP_OF_RESUME = 5, 1, 3


def build():
    model = nn.Sequential(*runs.layers(), nn.LayerNorm(runs.WIDTH), *runs.layers())
    model[4].weight = model[0].weight
    return model


def two_groups(model):
    weights, rest = ([each for each in model.parameters() if each.dim() == dim] for dim in (2, 1))
    return torch.optim.SGD([{"params": weights}, {"params": rest, "lr": 0.2}], 0.1, momentum=0.5)


def spoil_a_bias(model, dtype, now):
    """Overflows one gradient on the last rank, so that only one group and partition shows it."""

    def hook(grad):
        is_chosen = dtype == torch.float16 and now == [STEP_OF_OVERFLOW, runs.ranks() - 1]
        return grad * torch.inf if is_chosen else grad

    model[6].bias.register_hook(hook)


def plain_run(dtype, clip):
    model, now = runs.seeded(build), []
    spoil_a_bias(model, dtype, now)
    optimizer, scaler = two_groups(model), torch.GradScaler("cpu", enabled=dtype == torch.float16)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in range(runs.ranks()):
            now[:] = step, rank
            with torch.autocast("cpu", dtype):
                loss = runs.squared(model, runs.batch(step, rank), step) / 4
            scaler.scale(loss / runs.ranks()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), clip or torch.inf)
        scaler.step(optimizer)
        scaler.update()
    return model, scaler.get_scale()


def compare(folder, stage, dtype, clip, zero=None):
    cast = {"enabled": True, "dtype": str(dtype).removeprefix("torch.")}
    settings, now = runs.config(stage, zero, torch_autocast=cast, gradient_clipping=clip), []

    def start():
        engine = runs.engine_for(runs.seeded(build), settings, two_groups)
        spoil_a_bias(engine.module, dtype, now)
        return engine

    engine = start()
    for step in range(STEPS):
        if step == STEP_OF_RESUME:
            engine.save_checkpoint(str(folder), f"{stage}-{dtype}")
            (engine := start()).load_checkpoint(str(folder))
        now[:] = step, runs.rank()
        runs.train(engine, [step], lambda *given: runs.squared(*given) / 4)
    plain, scale = plain_run(dtype, clip)
    runs.assert_same_weights(engine, plain, 1e-4 if dtype == torch.float16 else 1e-3)
    if dtype == torch.float16:
        assert engine.skipped_steps == 1
        found = (
            engine.optimizer.loss_scale
            if stage
            else engine.torch_autocast_z0_gradscaler.get_scale()
        )
        assert found == scale


def under_zero(folder):
    offload = {"offload_optimizer": {"device": "cpu"}}
    compare(folder, 1, torch.float16, 0.05)
    compare(folder, 2, torch.float16, 0.0, offload)
    compare(folder, 3, torch.float16, 0.05)
    compare(folder, 2, torch.bfloat16, 0.05)
    runs.assert_trains_like_torch(runs.layers, runs.config(2))  # an engine that does not cast


def autocast_zero(folder):
    runs.on_two_ranks(under_zero, folder)


def autocast_no_zero(folder):
    compare(folder, 0, torch.float16, 0.05)
    compare(folder, 0, torch.bfloat16, 0.05)


def autocast_gathers(folder):
    runs.on_two_ranks(compare, folder, 3, torch.bfloat16, 0.0)


CHECKS = (autocast_gathers, autocast_zero, autocast_no_zero)
