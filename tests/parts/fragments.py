"""Checks of `safe_get_full_*` and `safe_set_full_*`, against plain torch's tensors."""

import torch

from . import runs

FLOAT32_SUMS = {**runs.BF16, "data_types": {"grad_accum_dtype": "fp32"}}


def get_and_set(settings, tolerance=1e-5):
    from deepspeed import utils

    engine, plain = runs.engine_for(runs.seeded(), settings), runs.seeded()
    pairs = list(zip(engine.module.parameters(), plain.parameters()))
    runs.backward(engine, 0)
    runs.plain_backward(plain, 0)
    for ours, theirs in pairs:
        found = utils.safe_get_full_grad(ours).float()
        torch.testing.assert_close(found, theirs.grad, rtol=0, atol=tolerance)
        utils.safe_set_full_fp32_param(ours, theirs.data.uniform_(-0.5, 0.5))
        assert torch.equal(utils.safe_get_full_fp32_param(ours), theirs.data)
        if hasattr(utils, "safe_set_full_grad"):
            utils.safe_set_full_grad(ours, theirs.grad.normal_())

    if limit := settings["gradient_clipping"]:
        torch.nn.utils.clip_grad_norm_(plain.parameters(), limit)
    engine.step()
    runs.sgd(plain).step()
    runs.assert_same_weights(engine, plain, tolerance)


def round_robin(folder):
    runs.on_two_ranks(get_and_set, runs.config(2, {"round_robin_gradients": True}))


def bf16_fragments(folder):
    runs.on_two_ranks(get_and_set, runs.config(1, **FLOAT32_SUMS), 0.01)


def uneven_fragments(folder):
    runs.on_two_ranks(get_and_set, runs.config(3))


def set_gradient_norms(folder):
    for stage in (2, 3):
        offload = {"offload_optimizer": {"device": "cpu"}}
        get_and_set(runs.config(stage, offload, gradient_clipping=1.0))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def live_moments(folder):
    from deepspeed import utils

    plain = runs.seeded()
    optimizer = adam(plain)
    runs.train_plain(plain, range(2), optimizer=optimizer)
    for settings in (runs.config(2), runs.config(1, **FLOAT32_SUMS)):
        engine = runs.engine_for(runs.seeded(), settings, adam)
        runs.train(engine, [0])
        engine.save_checkpoint(str(folder / str(engine.zero_optimization_stage())))
        engine.load_checkpoint(str(folder / str(engine.zero_optimization_stage())))
        runs.train(engine, [1])
        for ours, theirs in zip(engine.module.parameters(), plain.parameters()):
            found = utils.safe_get_full_optimizer_state(ours, "exp_avg")
            torch.testing.assert_close(found, optimizer.state[theirs]["exp_avg"], rtol=0, atol=2e-3)


def disk_fragments(folder):
    from deepspeed import utils

    def build():  # DeepSpeed swaps only large tensors.
        sizes = ((runs.WIDTH, 600), (600, 600), (600, runs.WIDTH))
        return torch.nn.Sequential(*(torch.nn.Linear(*each) for each in sizes))

    zero = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder)}}
    adam = {"lr": 0.01, "eps": 0.1}
    settings = runs.config(3, zero, optimizer={"type": "Adam", "params": adam})
    engine, plain = runs.engine_for(runs.seeded(build), settings), runs.seeded(build)
    optimizer = torch.optim.Adam(plain.parameters(), **adam)
    ours, theirs = engine.module[1].weight, plain[1].weight
    for step in range(3):
        runs.backward(engine, step)
        torch.testing.assert_close(utils.safe_get_full_fp32_param(ours).cpu(), theirs.data)
        engine.step()
        runs.train_plain(plain, [step], optimizer=optimizer)
        moment = optimizer.state[theirs]["exp_avg"]
        found = utils.safe_get_full_optimizer_state(ours, "exp_avg")
        torch.testing.assert_close(found.cpu(), moment)
        utils.safe_set_full_optimizer_state(ours, moment.mul_(2).to(found.device), "exp_avg")
        if hasattr(utils, "safe_get_local_fp32_param"):
            found = utils.safe_get_local_fp32_param(ours)
            torch.testing.assert_close(found.cpu(), theirs.data.flatten())
    runs.assert_same_weights(engine, plain)


CHECKS = (
    disk_fragments,
    round_robin,
    bf16_fragments,
    uneven_fragments,
    set_gradient_norms,
    live_moments,
)
