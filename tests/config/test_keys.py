"""A near miss of a real key is refused with the suggestion. Other keys are the application's."""

import random
import string

import pytest

from .reading import at, nested, read

pytestmark = pytest.mark.by_release


@pytest.mark.parametrize(
    ("path", "value", "meant"),
    [
        ("gradient_cliping", 1, "gradient_clipping"),
        ("gradientClipping", 1, "gradient_clipping"),
        ("gradient-clipping", 1, "gradient_clipping"),
        ("grad_clip", 1, "gradient_clipping"),
        ("\N{NO-BREAK SPACE}steps_per_print", 1, "steps_per_print"),
        ("FP16", {"enabled": True}, "fp16"),
        ("bf61", {"enabled": True}, "bf16"),
        ("zero_optimisation", {"stage": 2}, "zero_optimization"),
        ("lr_scheduler", {"type": "WarmupLR"}, "scheduler"),
        ("optimizer.parms", {"lr": 0.1}, "params"),
        ("optimizer.Type", "Adam", "type"),
        ("bf16.enable", True, "enabled"),
        ("zero_optimization.stgae", 2, "stage"),
        ("zero_optimization.offload_optimizer.devise", "cpu", "device"),
        ("checkpoint.parallel_write.pipeline_stages", True, "pipeline_stage"),
        ("data_efficiency.data_sampling.num_worker", 2, "num_workers"),
    ],
)
def test_a_near_miss(path, value, meant):
    with pytest.raises(ValueError, match=f"is not a setting. Did you mean '{meant}'"):
        read(**nested(path, value))


def test_a_key_with_a_dot():
    with pytest.raises(ValueError, match="Put 'stage' inside 'zero_optimization'"):
        read(**{"zero_optimization.stage": 2})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "path",
    [
        "train_micro_batch_size_per_gpu",
        "fp16.loss_scale",
        "aio.queue_depth",
        "activation_checkpointing.cpu_checkpointing",
        "zero_optimization.offload_param.pin_memory",
    ],
)
def test_any_one_slip_of_the_hand(path, seed):
    chance, key = random.Random(f"{path}{seed}"), path.split(".")[-1]
    at, letter = chance.randrange(len(key) - 1), chance.choice(string.ascii_lowercase)
    head, tail = key[:at], key[at + 2 :]
    one, two = key[at : at + 2]
    slips = {head + middle + tail for middle in (two, letter + two, two + one, letter + one + two)}
    for slip in slips - {key}:
        with pytest.raises(ValueError, match=f"{slip}' is not a setting. Did you mean '{key}'"):
            read(**nested(path.removesuffix(key) + slip, 1))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        *((key, 1) for key in ("seed", "eval_batch_size", "steps_per_epoch", "comment", "stage")),
        *((key, {"enabled": True}) for key in ("fp8", "fp32", "tf32", "msamp", "app", "mlflow")),
        ("gradient_checkpointing", True),
        ("_gradient_clipping", 1),
        ("checkpoints", "runs/1"),
        ("checkpoints", {"keep": 3}),
        ("aio.note", "x"),
        ("optimizer", {"type": "MyAdam", "params": {"beta1": 0.9}}),
        # Keys that only some releases read.
        ("aio", {"thread_count": 1, "intra_op_parallelism": 1, "use_gds": False}),
        ("torch_autocast", {"enabled": False}),
        ("data_types.param_dtype", None),
    ],
)
def test_another_key_is_left_alone(path, value):
    assert at(read(**nested(path, value))._param_dict, path) == value


def test_the_precision_sections_take_other_keys_on_every_release():
    config = read(fp16={"enabled": True, "fp16_opt_level": "O2"}, bf16={"loss_scale": 0})
    assert config._param_dict["fp16"]["enabled"] is True


def test_comments_do_not_reach_a_constructor():
    config = read(
        zero_optimization={"stage": 1, "_comment": "for now"},
        optimizer={"type": "Adam", "params": {"lr": 0.1, "// lr": 0.2}},
    )
    assert (config.zero_optimization_stage, config.optimizer_params) == (1, {"lr": 0.1})


def test_deepspeed_still_refuses_any_other_key_of_zero():
    with pytest.raises(ValueError, match="gradient_clipping"):
        read(zero_optimization={"gradient_clipping": 1.0})
