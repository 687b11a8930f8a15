"""A ZeRO-3 run with two groups that goes on, elsewhere, from a universal checkpoint."""

import functools
import sys
from pathlib import Path

import pytest
import torch

from ..parts.universal import convert
from ..support.processes import run
from . import runs
from .runs import OLD, WIDE, on_first_rank

SUB_GROUP_SIZES = {"memory": 3000, "disk": 10**9, "all on disk": 4000}


def groups(model, is_reversed=False):
    matrices, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    found = [
        {"params": matrices, "lr": 1e-5, "weight_decay": 0.1},
        {"params": biases, "lr": 1e-3, "weight_decay": 0.0, "betas": (0.5, 0.9)},
    ]
    return found[::-1] if is_reversed else found


@functools.cache
def reference(new_optimizer_at=None):
    plain, losses = runs.model(0, WIDE), []
    for step in range(OLD + 3):
        if step in (0, new_optimizer_at):
            optimizer = torch.optim.AdamW(groups(plain), eps=1e-6)
        optimizer.zero_grad()
        losses.append((loss := runs.loss_of(plain)).item())
        loss.backward()
        optimizer.step()
    return losses


def engine_for(folder, place, seed, is_reversed=False, stage=3, width=WIDE, **more):
    import deepspeed

    disk = {"device": "nvme", "nvme_path": str(folder / "swap")}
    zero = {"stage": stage, "reduce_bucket_size": 2 * WIDE**2}
    zero["sub_group_size"] = SUB_GROUP_SIZES[place]
    if place != "memory":
        zero["offload_optimizer"] = disk
    if place == "all on disk":
        zero["offload_param"] = {**disk, "max_in_cpu": 0, "buffer_size": 2 * WIDE**2}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": {"eps": 1e-6}},
        "zero_optimization": zero,
        **more,
    }
    model = runs.model(seed, width)
    parameters = groups(model, is_reversed)
    return deepspeed.initialize(model=model, model_parameters=parameters, config=config)[0]


def train(engine, expected):
    for each in expected:
        loss = runs.loss_of(engine)
        assert loss.item() == pytest.approx(each, rel=1e-5)
        engine.backward(loss)
        engine.step()


def convert_by_command(folder):
    """Runs the command of the docs, which has several workers."""
    import deepspeed

    site = Path(deepspeed.__file__).parents[1]
    options = ("--input_folder", folder / "saved", "--output_folder", folder / "universal")
    run(sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *options, PYTHONPATH=site)


def save_and_convert(folder, place, stage=3, convert=convert):
    train(engine := engine_for(folder, place, seed=0, stage=stage), reference()[:OLD])
    extra = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
    engine.save_checkpoint(str(folder), "saved", client_state=extra)
    on_first_rank(convert, folder)


def loader(folder, place, **options):
    return engine_for(folder, place, seed=1, checkpoint={"load_universal": True}, **options)


def resume(folder, place, **options):
    engine = loader(folder, place, **options)
    for _ in range(2):  # The second load replaces state that exists.
        engine.load_checkpoint(str(folder))
        train(engine, reference()[OLD:])
    return engine
