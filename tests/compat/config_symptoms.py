"""Symptom checks of the fixes to configs."""

from unittest import mock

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


def config_values(folder):
    import deepspeed

    typed = {"train_batch_size": 1, "dataloader_drop_last": "false"}
    assert deepspeed.DeepSpeedConfig(typed).dataloader_drop_last is False


def config_arguments(folder):
    import deepspeed

    config = {"max_out_tokens": 77}
    with mock.patch.object(deepspeed, "InferenceEngine", lambda model, config: config):
        assert deepspeed.init_inference(None, config, dtype="fp32").dtype == torch.float32
        assert config == {"max_out_tokens": 77}
        (folder / "config.json").write_text('{"max_out_tokens": "1e2"}')
        assert deepspeed.init_inference(None, folder / "config.json").max_out_tokens == 100


def config_uses(folder):
    with pytest.raises(ValueError, match=r"Move it into optimizer\.params"):
        engine_for(optimizer={"type": "AdamW", "lr": 0.5})


CHECKS = (optimizer_maximize, config_values, config_arguments, config_uses)
