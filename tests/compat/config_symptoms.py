"""Symptom checks of the fixes to configs."""

import pytest
import torch


def engine_for(**settings):
    import deepspeed

    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW"}, **settings}
    return deepspeed.initialize(model=model, config=config)[0]


def weight_after_a_step(engine):
    engine.backward(engine(torch.ones(1, 2, device=engine.device)).sum())
    engine.step()
    return engine.module.weight[0, 0].item()


def optimizer_maximize(folder):
    engine = engine_for(
        optimizer={"type": "AdamW", "params": {"lr": 0.5, "maximize": True}},
        zero_optimization={"stage": 2, "reduce_bucket_size": 100},
    )
    assert weight_after_a_step(engine) == pytest.approx(0.5)


CHECKS = (optimizer_maximize,)
