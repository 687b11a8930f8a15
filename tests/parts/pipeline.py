"""Checks that a pipeline trains to the weights of the same layers in one plain model."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from . import runs
from .runs import WIDTH

BATCHES = 3


class Fork(nn.Linear):
    def forward(self, inputs):
        hidden = super().forward(inputs)
        return hidden, hidden.tanh()


class Join(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0] * pair[1])


def layers():
    """Two stages of these pass each other a pair of tensors."""
    return [kind(WIDTH, WIDTH) for kind in (nn.Linear, Fork, Join, nn.Linear)]


def examples(step, index=0, dtype=torch.float32):
    steps = range(BATCHES * step, BATCHES * (step + 1))
    return [(runs.batch(n, index).to(dtype), runs.batch(50 + n, index).to(dtype)) for n in steps]


def mean_loss(model, pairs):
    return sum(nn.functional.mse_loss(model(inputs), target) for inputs, target in pairs) / len(
        pairs
    )


def pipeline(settings, stages, **more):
    import deepspeed

    deepspeed.init_distributed()
    more.update(num_stages=stages, loss_fn=nn.MSELoss(), partition_method="uniform")
    model = deepspeed.PipelineModule(runs.seeded(layers), **more)
    return runs.engine_for(model, {**settings, "gradient_accumulation_steps": BATCHES})


def assert_trains_like_torch(settings, stages=1, **more):
    engine, plain = pipeline(settings, stages, **more), nn.Sequential(*runs.seeded(layers))
    dtype, copies = next(engine.parameters()).dtype, runs.ranks() // stages
    for step in range(2):
        engine.train_batch(iter(examples(step, runs.rank() % copies, dtype)))
        plain.zero_grad()
        mean_loss(plain, [each for n in range(copies) for each in examples(step, n)]).backward()
        if limit := settings["gradient_clipping"]:
            nn.utils.clip_grad_norm_(plain.parameters(), limit)
        runs.sgd(plain).step()
    runs.assert_same_weights(engine, plain, 1e-5 if dtype == torch.float32 else 4e-3)


def unsynced_loss(folder):
    engine = runs.engine_for(runs.seeded(), runs.config(gradient_accumulation_steps=2))
    with engine.no_sync():
        runs.backward(engine, 0)
    plain = runs.seeded()
    runs.plain_backward(plain, 0)
    torch.testing.assert_close(engine.module[0].weight.grad.cpu(), plain[0].weight.grad / 2)
    assert_trains_like_torch(runs.config())


def pipeline_backward(folder):
    runs.on_two_ranks(assert_trains_like_torch, runs.config(1), 2)


def pipeline_clipping(folder):
    runs.on_two_ranks(assert_trains_like_torch, runs.config(gradient_clipping=0.1), 2)


def pipeline_eval(folder):
    pairs = examples(0) + examples(1)
    found = pipeline(runs.config(), 1).eval_batch(iter(pairs), num_micro_batches=len(pairs))
    expected = mean_loss(nn.Sequential(*runs.seeded(layers)), pairs)
    torch.testing.assert_close(found.cpu().squeeze(), expected)


def pipeline_segments(folder):
    def reentrant(function, *inputs):
        return checkpoint(function, *inputs, use_reentrant=True)

    assert_trains_like_torch(
        runs.config(), activation_checkpoint_interval=1, activation_checkpoint_func=reentrant
    )


CHECKS = (unsynced_loss, pipeline_backward, pipeline_clipping, pipeline_eval, pipeline_segments)
