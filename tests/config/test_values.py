"""A value means what it says, or is refused by the name of its key."""

import copy
import random
from pathlib import Path

import pytest

from .reading import at, nested, read, typed

pytestmark = pytest.mark.by_release

PLAIN = {
    "train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "steps_per_print": 1000,
    "wall_clock_breakdown": False,
    "fp16": {"enabled": True, "loss_scale_window": 500, "consecutive_hysteresis": False},
    "bf16": {"enabled": False},
    "optimizer": {
        "type": "AdamW",
        "params": {"lr": 1e-4, "betas": [0.0, 0.95], "weight_decay": 0.01, "torch_adam": False},
    },
    "scheduler": {
        "type": "OneCycle",
        "params": {"cycle_min_lr": 1e-5, "cycle_first_step_size": 20, "cycle_momentum": False},
    },
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 500_000_000,
        "overlap_comm": False,
        "offload_param": {"device": "cpu", "buffer_size": 1000, "pin_memory": True},
    },
    "aio": {"block_size": 4096, "single_submit": False},
    "activation_checkpointing": {"number_checkpoints": 4, "cpu_checkpointing": False},
    "checkpoint": {"parallel_write": {"pipeline_stage": False}},
    "flops_profiler": {"enabled": False, "profile_step": 3},
    "pipeline": {"activation_checkpoint_interval": 2, "use_reentrant": False},
    "hybrid_engine": {"enabled": False, "max_out_tokens": 100},
    "data_efficiency": {
        "seed": 7,
        "data_sampling": {"num_workers": 2, "curriculum_learning": {"enabled": False}},
        "data_routing": {"enabled": False, "random_ltd": {"enabled": False}},
    },
}


def retyped(value, chance):
    if isinstance(value, dict):
        return {key: retyped(each, chance) for key, each in value.items()}
    if isinstance(value, list):
        return chance.choice([str(value), str(value)[1:-1], [retyped(x, chance) for x in value]])
    if isinstance(value, str):
        return chance.choice([value.upper(), value.lower()])
    if isinstance(value, bool):
        return chance.choice([str(value), str(value).lower(), str(value).upper()])
    return chance.choice([str(value), f"{value:e}", f" {value} ", float(value)])


@pytest.mark.parametrize("seed", range(12))
def test_any_spelling_of_a_config_reads_the_same_and_is_left_unchanged(seed):
    given = retyped(PLAIN, random.Random(seed))
    before = copy.deepcopy(given)
    config = read(**given)
    assert typed(config._param_dict) == typed(PLAIN)
    assert typed(given) == typed(before)
    assert config.train_micro_batch_size_per_gpu == 4
    assert config.zero_config.reduce_bucket_size == 500_000_000


@pytest.mark.parametrize(
    ("path", "given", "meant"),
    [
        ("zero_optimization.stage3_prefetch_bucket_size", 0.9 * 64 * 64, 3686),
        ("zero_optimization.reduce_bucket_size", "1234.5", 1234),
        ("zero_optimization.offload_param.device", None, "none"),
        ("zero_optimization.offload_param.nvme_path", "~/swap", f"{Path.home()}/swap"),
        ("zero_optimization.offload_param.nvme_path", Path("~"), str(Path.home())),
        ("csv_monitor.output_path", "$SCRATCH/logs", "/big/logs"),
        ("csv_monitor.job_name", "1e3", "1e3"),
        ("data_types.grad_accum_dtype", "BF16", "bf16"),
        ("steps_per_print", float("inf"), float("inf")),
        ("gradient_clipping", None, 0.0),
        ("bf16", "true", {"enabled": True}),
        ("optimizer", {"type": "sgd"}, {"type": "SGD"}),
        ("scheduler", {"type": "warmuplr"}, {"type": "WarmupLR", "params": {}}),
        ("my_app", {"lr": "1e-4", "size": "auto"}, {"lr": "1e-4", "size": "auto"}),
    ],
)
def test_a_value_means_what_it_says(path, given, meant, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/big")
    assert typed(at(read(**nested(path, given))._param_dict, path)) == typed(meant)


@pytest.mark.parametrize("name", ["bf16", "bfp16", "BFloat16"])
def test_each_name_of_a_communication_type(name):
    assert str(read(communication_data_type=name).communication_data_type) == "torch.bfloat16"


def test_a_section_that_is_null_is_absent():
    config = read(optimizer=None, fp16="None", zero_optimization={"offload_optimizer": False})
    assert config._param_dict == {"train_batch_size": 4, "zero_optimization": {}}


@pytest.mark.parametrize(
    "key", ["seq_parallel_comm_data_type", "seq_parallel_communication_data_type"]
)
def test_a_renamed_key_works_under_both_names(key):
    assert str(read(**{key: "bf16"}).seq_parallel_communication_data_type) == "torch.bfloat16"


@pytest.mark.parametrize(
    ("path", "given", "problem"),
    [
        ("train_batch_size", "auto", "Trainer"),
        ("gradient_accumulation_steps", "auto", "Trainer"),
        ("prescale_gradients", "auto", "Trainer"),
        ("train_batch_size", 2.5, "whole number"),
        ("train_batch_size", "1,000", "whole number"),
        ("zero_optimization.stage", "2.5", "whole number"),
        ("zero_optimization.reduce_bucket_size", "nan", "whole number"),
        ("zero_optimization.offload_optimizer", "cpu", "keys and values"),
        ("fp16.enabled", "flase", "true or false"),
        ("zero_optimization.offload_param.nvme_path", "D:\temp\nvme", "backslash"),
    ],
)
def test_a_bad_value_is_refused_by_name(path, given, problem):
    with pytest.raises(ValueError, match=f"{path} is .*{problem}"):
        read(**nested(path, given))


def test_auto_never_turns_half_precision_on():
    try:
        config = read(fp16={"enabled": "auto"})
    except ValueError as error:
        assert 'fp16.enabled is "auto"' in str(error)  # noqa: PT017
    else:  # This release takes it for the default.
        assert not config.float16_config.enabled


def test_auto_stays_where_deepspeed_takes_it_or_does_not_read_it():
    config = read(
        zero_optimization={"stage": 3, "reduce_bucket_size": "auto"},
        fp16={"enabled": False, "loss_scale": "auto"},
        flops_profiler={"profile_step": "auto"},
        aio={"block_size": "auto"},
        pipeline={"stages": "auto"},
        scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    )
    assert config.zero_config.reduce_bucket_size == 5e8


@pytest.mark.parametrize("offload", ["offload_optimizer", "offload_param"])
def test_nvme_needs_stage_3_and_a_folder(offload):
    disk = {offload: {"device": "NVMe", "nvme_path": "swap"}}
    for stage in ({}, {"stage": 1}, {"stage": "2"}):
        with pytest.raises(ValueError, match=f'{offload}.device is "nvme", but ZeRO stage'):
            read(zero_optimization={**stage, **disk})
    zero = read(zero_optimization={"stage": "3", **disk}).zero_config
    assert getattr(zero, offload).device == "nvme"
    with pytest.raises(ValueError, match=f"{offload} needs .*nvme_path"):
        read(zero_optimization={"stage": 3, offload: {"device": "nvme"}})
    with pytest.raises(ValueError, match=r'aio\.block_size is "auto"'):
        read(zero_optimization={"stage": 3, **disk}, aio={"block_size": "auto"})
