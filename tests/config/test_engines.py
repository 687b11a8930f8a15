"""Every way in reads a config alike, and the parts that are used late are judged then."""

import base64
import copy
import json
from argparse import Namespace
from unittest import mock

import pytest
import torch

from ..support.processes import in_fresh_process
from ..support.releases import is_release

pytestmark = pytest.mark.by_release

TYPED = {
    "train_batch_size": "2",
    "gradient_clipping": "0",
    "bf16": {"enabled": "false"},
    "hybrid_engine": {"enabled": "False"},
    "zero_optimization": {"stage": "1", "reduce_bucket_size": 100.5},
    "optimizer": {
        "type": "ADAM",
        "params": {"lr": "1e-1", "weight_decay": "0.5", "adam_w_mode": "false", "betas": "0, 0.9"},
    },
}
INPUTS = torch.arange(6.0).view(2, 3)


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 3)


def start(model=None, **arguments):
    import deepspeed

    return deepspeed.initialize(model=layer() if model is None else model, **arguments)[0]


def trains_as_torch_does_from_every_source(folder):
    plain = layer()
    optimizer = torch.optim.Adam(plain.parameters(), 0.1, (0.0, 0.9), weight_decay=0.5)
    plain(INPUTS).square().mean().backward()
    optimizer.step()

    file, given = folder / "ds.json", copy.deepcopy(TYPED)
    file.write_text(json.dumps(TYPED))
    args = Namespace(deepspeed_config=file)
    for arguments in (
        *({"config": each} for each in (given, file, str(file))),
        {"config_params": base64.urlsafe_b64encode(file.read_bytes()).decode()},
        {"args": args},
    ):
        engine = start(**arguments)
        engine.backward(engine(INPUTS.to(engine.device)).square().mean())
        engine.step()
        torch.testing.assert_close(engine.module.weight.cpu(), plain.weight)
    assert given == TYPED
    assert args.deepspeed_config is file


def refuses_what_it_is_about_to_use():
    def adam(**params):
        return {"optimizer": {"type": "Adam", "params": params}}

    def warmup(**params):
        return {**adam(), "scheduler": {"type": "WarmupLR", "params": params}}

    for settings, problem in (
        (adam(lr="auto"), 'optimizer.params.lr is "auto"'),
        (adam(betas=[0.9, "auto"]), 'optimizer.params.betas is "auto"'),
        (adam(lr="fast"), "optimizer.params.lr is 'fast', but must be a number"),
        (adam(weight_decy=0.1), "Did you mean 'weight_decay'"),
        (adam(adamw_mode=False), "Did you mean 'adam_w_mode'"),
        ({**adam(), "gradient_clipping": "auto"}, 'gradient_clipping is "auto"'),
        (warmup(warmup_num_steps="auto"), 'scheduler.params.warmup_num_steps is "auto"'),
        (warmup(warmup_type="cosine"), "warmup_type is 'cosine', but must be"),
        ({**adam(), "scheduler": {"params": {"warmup_max_lr": 1}}}, 'no "type"'),
    ):
        with pytest.raises(ValueError, match=problem):
            start(config={"train_batch_size": 2, **settings})

    if is_release(">=0.12.3"):
        partial = {"stage": 3, "offload_optimizer": {"device": "cpu", "ratio": 0.5}}
        with pytest.raises(ValueError, match="maximize does not work with a partial offload"):
            start(config={**TYPED, **adam(maximize="true"), "zero_optimization": partial})

    model = layer()
    own = torch.optim.SGD(model.parameters(), 0.25)
    unused = {"train_batch_size": 2, **adam(lr="auto", beta1=0.9)}
    assert start(model, optimizer=own, config=unused).get_lr() == [0.25]
    linear = warmup(warmup_type="Linear", warmup_num_steps="1e1", warmup_max_lr="1")
    scheduler = start(config={"train_batch_size": 2, **linear}).lr_scheduler
    scheduler.step(5)
    assert scheduler.get_last_lr() == [0.5]


def reads_the_other_entries():
    import deepspeed
    from deepspeed.pipe import PipelineModule

    pipeline = {"activation_checkpoint_interval": "1", "use_reentrant": "false"}
    model = PipelineModule([layer()], num_stages=1, loss_fn=torch.nn.MSELoss())
    start(model, config={**TYPED, "pipeline": pipeline})
    assert model.activation_checkpoint_interval == 1

    def configure(**section):
        config = {"train_batch_size": "2", "activation_checkpointing": section}
        deepspeed.checkpointing.configure(None, deepspeed_config=config)

    configure(partition_activations="false", profile="true")
    assert deepspeed.checkpointing.PARTITION_ACTIVATIONS is False
    assert deepspeed.checkpointing.PROFILE_TIME is True
    with pytest.raises(ValueError, match=r'activation_checkpointing\.profile is "auto"'):
        configure(profile="auto")

    with mock.patch.object(deepspeed, "InferenceEngine", lambda model, config: config):
        got = deepspeed.init_inference(None, {"tp": {"tp_size": "1e0"}}, dtype="BF16", moe="false")
        assert (got.tensor_parallel.tp_size, got.dtype, got.moe.enabled) == (1, torch.bfloat16, 0)
        with pytest.raises(ValueError, match="Did you mean 'replace_with_kernel_inject'"):
            deepspeed.init_inference(None, replace_with_kernel_injet=True)

    early = {**TYPED, "zero_optimization": {"stage": "3"}, "gradient_clipping": "auto"}
    with deepspeed.zero.Init(config_dict_or_path={**early, "bf16": {"enabled": "True"}}):
        assert layer().weight.ds_tensor.dtype == torch.bfloat16


def all_of_them(folder):
    trains_as_torch_does_from_every_source(folder)
    refuses_what_it_is_about_to_use()
    reads_the_other_entries()


def test_engines(tmp_path):
    in_fresh_process(all_of_them, tmp_path)
