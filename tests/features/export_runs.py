"""Exports of checkpoints, against the same training in plain torch."""

import inspect
import json
import os
import sys
from pathlib import Path

import torch

from ..support.processes import run
from ..support.releases import is_release
from .networks import (
    OFFLOAD,
    TYPES,
    Network,
    assert_moved_alike,
    batch,
    engine_for,
    groups_of,
    on_disk,
    train,
    weights_of,
)

SETTINGS = {"lr": 0.01, "weight_decay": 0.0, "eps": 1e-4}
ADAMW = {"type": "AdamW", "params": SETTINGS}
GATHER = {"stage3_gather_16bit_weights_on_model_save": True}
RUNS = {
    "plain": ({"stage": 0}, {}),
    "fp16": ({"stage": 0}, {"dtype": "fp16"}),
    "bf16": ({"stage": 0}, {"dtype": "bf16"}),
    "unfused": (
        {"stage": 0},
        {"dtype": "fp16", "optimizer": lambda groups: torch.optim.AdamW(groups, **SETTINGS)},
    ),
    "stage 1": ({"stage": 1}, {"dtype": "bf16"}),
    "float32 sums": ({"stage": 1}, {"dtype": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}),
    "stage 2": ({"stage": 2, "round_robin_gradients": True, **OFFLOAD}, {"dtype": "fp16"}),
    "stage 3": ({"stage": 3, "sub_group_size": 100, **GATHER}, {"dtype": "bf16"}),
    "stage 3 offload": ({"stage": 3, "offload_param": {"device": "cpu"}, **OFFLOAD, **GATHER}, {}),
}


def plainly_trained(dtype, width):
    network = Network(width=width).to(TYPES[dtype]).float()
    optimizer = torch.optim.AdamW(groups_of(network), **SETTINGS)
    for step in range(2):
        optimizer.zero_grad()
        network(batch(step)).backward()
        optimizer.step()
    return network.state_dict()


def assert_exported(exported, held, dtype="fp32"):
    """The export rounds to what the model held, and has the bits that the model lacks."""
    assert exported.keys() == held.keys()
    for name, each in exported.items():
        assert each.dtype == (torch.int64 if name == "count" else torch.float32), name
        assert torch.equal(each.to(held[name].dtype), held[name]), name
        if dtype != "fp32" and name not in ("count", "gain") and "frozen" not in name:
            assert not torch.equal(each, held[name].float()), f"{name} is not the master weight"


def read_output(path):
    if path.is_file():
        return torch.load(path)
    from safetensors.torch import load_file

    found = {}
    for file in (*path.glob("*.bin"), *path.glob("*.safetensors")):
        found.update(torch.load(file) if file.suffix == ".bin" else load_file(file))
    for index in path.glob("*.index.json"):
        assert json.loads(index.read_text("utf-8"))["weight_map"].keys() == found.keys()
    return found


def check_functions(saved, held, dtype, width):
    from deepspeed.utils import zero_to_fp32

    exported = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(str(saved))
    assert_exported(exported, held, dtype)
    assert exported["lm_head.weight"] is exported["embed.weight"]
    loaded = zero_to_fp32.load_state_dict_from_zero_checkpoint(Network(1, width), str(saved))
    assert_exported(loaded.state_dict(), held, dtype)

    convert = zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict
    known, ways = inspect.signature(convert).parameters, [{}]
    if "safe_serialization" in known:
        small = {"max_shard_size": 2000}
        ways += [small, {"safe_serialization": True}, {"safe_serialization": True, **small}]
    for number, options in enumerate(ways):
        convert(str(saved), str(saved / "new" / str(number)), **options)
        assert_exported(read_output(saved / "new" / str(number)), held, dtype)
    if "exclude_frozen_parameters" in known:
        convert(str(saved), str(saved / "trained"), exclude_frozen_parameters=True)
        trained = {name: each for name, each in held.items() if "frozen" not in name}
        assert_exported(read_output(saved / "trained"), trained, dtype)
    return exported


def check_16_bits(engine, folder, held):
    engine.save_16bit_model(str(folder), "all.bin")
    if is_release(">=0.13.2"):
        engine.save_16bit_model(str(folder), "trained.bin", exclude_frozen_parameters=True)
    if torch.distributed.get_rank() == 0:
        saved = dict(torch.load(folder / "all.bin", map_location="cpu"))
        torch.testing.assert_close(saved, held, rtol=0, atol=0)
        if is_release(">=0.13.2"):
            trained = {name for name in held if "frozen" not in name}
            assert torch.load(folder / "trained.bin").keys() == trained


def export(folder, zero, options):
    dtype, width = options.get("dtype", "fp32"), options.get("width", 13)
    engine = engine_for(zero=zero, **{"optimizer": ADAMW, **options})
    held = train(engine, range(2))
    engine.save_checkpoint(str(folder))
    check_16_bits(engine, folder, held)
    torch.distributed.barrier()
    if torch.distributed.get_rank() == 0:
        exported = check_functions(folder, held, dtype, width)
        if dtype == "fp32" and "zenflow" not in zero:
            assert_moved_alike(exported, plainly_trained(dtype, width), 1e-3, dtype, width)
    return held


def follow_all(folder, names):
    for name in names:
        print("Export:", name)
        export(folder / name, *RUNS[name])


def all_on_disk(folder):
    disk = on_disk(folder)
    sizes = {"max_in_cpu": 0, "buffer_size": 600_000, "buffer_count": 8}
    disk["offload_param"] = {**disk["offload_optimizer"], **sizes}
    zero = {"stage": 3, "sub_group_size": 300_000, "stage3_prefetch_bucket_size": 0, **GATHER}
    return {**zero, **disk}


def export_from_disk(folder):
    held = export(folder, all_on_disk(folder), {"width": 750})
    second = engine_for(ADAMW, all_on_disk(folder / "second"), seed=1, width=750)
    second.load_checkpoint(str(folder))
    torch.testing.assert_close(weights_of(second), held, rtol=0, atol=0)


def export_zenflow(folder):
    zenflow = {"select_strategy": "step", "select_interval": 3, "update_interval": 3}
    export(folder, {"stage": 2, **OFFLOAD, "zenflow": zenflow}, {"dtype": "fp32"})


def export_without_names(folder):
    """Stock records no names for the master weights of stage 0."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name in ("fp16", "unfused"):
        held = export(folder / name, *RUNS[name])
        (file,) = (folder / name).glob("*/*model_states.pt")
        torch.save({**torch.load(file, weights_only=False), "param_shapes": None}, file)
        assert_exported(get_fp32_state_dict_from_zero_checkpoint(str(folder / name)), held, "fp16")


def export_what_the_optimizer_lacks(folder):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    engine = engine_for(lambda groups: torch.optim.AdamW(groups[:1]), {"stage": 3})
    held = train(engine, range(2))
    engine.save_checkpoint(str(folder))
    assert_exported(get_fp32_state_dict_from_zero_checkpoint(str(folder)), held)


def export_by_script(folder):
    import deepspeed

    held = export(folder, *RUNS["fp16"])
    options = ["--safe_serialization"] if is_release(">=0.15.3") else []
    path = os.pathsep.join([str(Path(deepspeed.__file__).parents[1]), *sys.path])
    programs = {"copy": ["zero_to_fp32.py"], "module": ["-m", "deepspeed.utils.zero_to_fp32"]}
    for out, program in programs.items():
        run(sys.executable, *program, ".", out, *options, cwd=folder, PYTHONPATH=path)
        assert_exported(read_output(folder / out), held, "fp16")
