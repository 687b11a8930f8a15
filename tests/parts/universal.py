"""Checks that a run resumes from a universal checkpoint as if it had not stopped."""

import multiprocessing
import shutil
import sys
from unittest import mock

import torch
from packaging.version import Version
from torch import nn

from ..support.releases import is_release
from . import runs


def build():
    model = nn.Sequential(*runs.layers(), nn.BatchNorm1d(runs.WIDTH), nn.Tanh())
    model[0].bias.requires_grad_(False)
    model[2].bias = None  # The norm would cancel it, and Adam would magnify its rounding errors.
    return model


def adam(model):
    return torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)


def convert(folder, tag="saved", output=None):
    from deepspeed.checkpoint import ds_to_universal

    if sys.platform == "linux":  # Other workers would spend seconds importing DeepSpeed.
        multiprocessing.set_start_method("fork", force=True)
    options = ["--input_folder", folder / tag, "--output_folder", output or folder / "universal"]
    options += ["--num_extract_workers", 1, "--num_merge_workers", 1]
    with mock.patch.object(sys, "argv", ["ds_to_universal", *map(str, options)]):
        ds_to_universal.main(*[ds_to_universal.parse_arguments()] if is_release(">=0.14.1") else [])


def convert_by_hand(folder):
    """Writes the same files from plain torch. Before 0.12.5 the converter reads only Megatron's."""
    import deepspeed

    plain, zero = runs.seeded(build), folder / "universal" / "zero"
    runs.train_plain(plain, range(2), optimizer=(optimizer := adam(plain)))
    for name, weight in plain.named_parameters():
        (zero / name).mkdir(parents=True)
        for key, value in {"fp32": weight.data, **optimizer.state[weight]}.items():
            torch.save({"param": value}, zero / name / f"{key}.pt")
    torch.save({"ds_version": deepspeed.__version__}, zero / "optimizer_state.pt")
    shutil.copy(folder / "saved" / "mp_rank_00_model_states.pt", zero.parent)


def universal_rest(folder):
    import deepspeed

    has_stage_3 = Version(deepspeed.__version__) >= Version("0.14.5")
    for stage in (2, 3) if has_stage_3 else (2,):
        resume(folder / str(stage), stage)


def universal_load(folder):
    universal_rest(folder)


def universal_views(folder):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    engine = resume(folder, 2)
    engine.load_checkpoint(str(folder), "universal")
    runs.train(engine, [2])
    runs.train_plain(plain := runs.seeded(build), range(3), optimizer=(optimizer := adam(plain)))
    ours, theirs = engine.module[0].weight, plain[0].weight
    found = safe_get_full_fp32_param(ours), safe_get_full_optimizer_state(ours, "exp_avg")
    expected = theirs.data, optimizer.state[theirs]["exp_avg"]
    torch.testing.assert_close(found, expected, check_device=False)


def resume(folder, stage):
    engine = runs.engine_for(runs.seeded(build), runs.config(stage), adam)
    runs.train(engine, range(2))
    extra = {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}}
    engine.save_checkpoint(str(folder), "saved", client_state=extra)
    (convert if is_release(">=0.12.5") else convert_by_hand)(folder)

    engine = runs.engine_for(build(), runs.config(stage, checkpoint={"load_universal": True}), adam)
    engine.load_checkpoint(str(folder), "universal")
    runs.train(engine, [2, 3])
    plain = runs.seeded(build)
    runs.train_plain(plain, range(4), optimizer=adam(plain))
    runs.assert_same_weights(engine, plain, 1e-4)
    found = [each.cpu() for each in engine.module.buffers()]
    torch.testing.assert_close(found, list(plain.buffers()))
    return engine


CHECKS = (universal_rest, universal_load, universal_views)
