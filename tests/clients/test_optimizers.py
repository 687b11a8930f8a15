"""accelerate trains with the optimizer that it was given, when that optimizer is offloaded."""

import random
from functools import partial

import pytest
import torch

from ..support.processes import in_fresh_process
from . import loops


def imitation(path, base, **attributes):
    """Returns a class with the name of another package's optimizer, and the base's rule."""
    module, _, name = path.rpartition(".")
    return type(name, (base,), {"__module__": module, **attributes})


def drawn_optimizers(draw):
    """Yields the class that DeepSpeed must end up with, the user's optimizer and its reference."""
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    def settings():
        return {"lr": draw.uniform(0.01, 0.05), "weight_decay": draw.uniform(0.05, 0.3)}

    optim = torch.optim
    for name, kind, more in [
        ("DeepSpeedCPUAdam", optim.Adam, {"betas": (0.8, 0.9)}),
        ("DeepSpeedCPUAdam", optim.AdamW, {"eps": 0.01}),
        ("AdamW", optim.AdamW, {"amsgrad": True, "betas": (0.5, 0.5)}),
        ("Adagrad", optim.Adagrad, {"lr_decay": 0.5}),
        ("SGD", optim.SGD, {"momentum": 0.9}),
        ("RMSprop", optim.RMSprop, {"eps": 0.01}),
        ("DeepSpeedCPUAdam", imitation("bitsandbytes.optim.PagedAdamW8bit", optim.AdamW), {}),
        ("DeepSpeedCPUAdam", imitation("bitsandbytes.optim.Adam8bit", optim.AdamW), {}),
        ("DeepSpeedCPUAdam", imitation("torchao.optim.Adam8bit", optim.Adam, is_adamw=False), {}),
        ("DeepSpeedCPUAdam", imitation("apex.FusedAdam", optim.AdamW, adam_w_mode=1), {}),
        ("FusedSGD", imitation("apex.FusedSGD", optim.SGD), {}),
    ]:
        make = partial(kind, **settings(), **more)
        yield name, make, make
    for kind in (DeepSpeedCPUAdam, FusedAdam):
        drawn = settings()
        yield kind.__name__, partial(kind, **drawn), partial(optim.AdamW, **drawn)


def train_each(folder):
    draw, data = random.Random(0), loops.rows(8)
    for index, (name, make, reference) in enumerate(drawn_optimizers(draw)):
        stage, expected = draw.randint(1, 3), loops.plain(data, reference)
        for checkpoint in ("save_to", "resume_from"):
            accelerator = loops.accelerator_for(stage, **loops.OFFLOAD)
            got = loops.train(accelerator, data, make, **{checkpoint: folder / str(index)})
            assert (
                type(accelerator.deepspeed_engine_wrapped.engine.basic_optimizer).__name__ == name
            )
            loops.assert_same(got, expected)


def test_an_offloaded_optimizer_trains_and_resumes_as_in_torch(tmp_path):
    in_fresh_process(train_each, tmp_path)


def train_with_the_setting():
    from deepspeed.runtime.zero.utils import ZeRORuntimeException

    def trains_with(make, forced):
        accelerator = loops.accelerator_for(2, **loops.OFFLOAD)
        accelerator.state.deepspeed_plugin.deepspeed_config["zero_force_ds_cpu_optimizer"] = forced
        loops.train(accelerator, loops.rows(4), make)
        return type(accelerator.deepspeed_engine_wrapped.engine.basic_optimizer).__name__

    assert trains_with(loops.adamw, True) == "DeepSpeedCPUAdam"
    assert trains_with(loops.adamw, False) == trains_with(loops.adamw, "false") == "AdamW"
    with pytest.raises(ZeRORuntimeException, match="zero_force_ds_cpu_optimizer"):
        trains_with(partial(torch.optim.SGD, lr=0.1), True)


def test_the_config_can_keep_the_optimizer_or_require_deepspeeds():
    in_fresh_process(train_with_the_setting)
