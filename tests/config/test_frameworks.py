"""The keys and values that fine-tuning frameworks ship or generate pass as they are."""

import pytest

from .reading import read

pytestmark = pytest.mark.by_release

SCALING = {"loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1}
# As zero.Init sees them under Trainer, which has filled in only the batch and the precision.
TRAINER = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "steps_per_print": float("inf"),
    "zero_allow_untested_optimizer": True,
    "bf16": {"enabled": True},
    "fp16": dict(SCALING, enabled=False, auto_cast=False, initial_scale_power=32),
}
PINNED = {"device": "cpu", "pin_memory": True}
STAGE_2 = dict(
    stage=2,
    offload_optimizer=PINNED,
    **dict.fromkeys(["allgather_bucket_size", "reduce_bucket_size"], 5e8),
    **dict.fromkeys(["allgather_partitions", "reduce_scatter", "round_robin_gradients"], True),
)
STAGE_3 = {
    "stage": 3,
    "overlap_comm": False,
    "contiguous_gradients": True,
    "offload_param": PINNED,
    "reduce_bucket_size": "auto",
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
}
LIMITS = ("max_live_parameters", "max_reuse_distance")
DISK = {"device": "nvme", "nvme_path": "/local_nvme", "buffer_count": 4, "pin_memory": False}
AIO = {
    "block_size": 2**20,
    "queue_depth": 8,
    "thread_count": 1,
    "single_submit": False,
    "overlap_events": True,
}

CONFIGS = {
    "LLaMA-Factory, stage 0": dict(TRAINER, zero_optimization=dict(STAGE_2, stage=0)),
    "LLaMA-Factory, tensor parallel": dict(
        TRAINER, _comment="a link", zero_optimization=STAGE_2, tensor_parallel={"autotp_size": 2}
    ),
    "LLaMA-Factory, fp8": dict(
        TRAINER,
        zero_optimization=dict(
            STAGE_3,
            **{f"stage3_{name}": 1e9 for name in LIMITS},
            sub_group_size=1e9,
            stage3_gather_16bit_weights_on_model_save=True,
        ),
        zero_force_ds_cpu_optimizer=True,
        comms_config={"verbose": False},
        monitor_config={"enabled": True, "tag": "a tag", "csv_monitor": {"enabled": False}},
    ),
    "axolotl, compiled": dict(
        TRAINER, zero_optimization={"stage": 1}, compile={"backend": "inductor", "disable": False}
    ),
    "axolotl, stage 3": dict(
        TRAINER,
        wall_clock_breakdown=False,
        zero_optimization=dict(
            STAGE_3,
            **dict.fromkeys([*LIMITS, "sub_group_size"], 0),
            gather_16bit_weights_on_model_save=True,
        ),
    ),
    "accelerate": dict(
        TRAINER,
        msamp={"enabled": True, "opt_level": "O1"},
        zero_optimization={
            "stage": 2,
            "offload_optimizer": {"device": "none", "nvme_path": None},
            "offload_param": {"device": "cpu", "nvme_path": None},
            "stage3_gather_16bit_weights_on_model_save": False,
        },
    ),
    "transformers": dict(
        TRAINER,
        gradient_clipping="auto",
        aio=AIO,
        checkpoint={"use_node_local_storage": True},
        optimizer={
            "type": "AdamW",
            "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto"),
        },
        scheduler={
            "type": "WarmupDecayLR",
            "params": dict.fromkeys(
                ["total_num_steps", "warmup_max_lr", "warmup_num_steps"], "auto"
            ),
        },
        zero_optimization=dict(STAGE_3, offload_optimizer=dict(DISK, fast_init=False)),
    ),
    "Lightning": {
        "aio": AIO,
        "gradient_clipping": 0.0,
        "fp16": dict(SCALING, enabled=True, initial_scale_power=16),
        "activation_checkpointing": {
            "partition_activations": False,
            "cpu_checkpointing": False,
            "contiguous_memory_optimization": False,
            "synchronize_checkpoint_boundary": False,
        },
        "zero_optimization": {
            "stage": 3,
            "sub_group_size": 10**12,
            "offload_optimizer": DISK,
            "offload_param": dict(DISK, buffer_size=10**8, max_in_cpu=10**9),
        },
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_frameworks_config(name):
    given = CONFIGS[name]
    config = read(**given)
    assert config.zero_optimization_stage == given["zero_optimization"]["stage"]
    assert config._param_dict.keys() >= given.keys()


def test_aio_inside_zero_as_transformers_documents_it():
    zero = {"stage": 3, "offload_param": DISK, "aio": {**AIO, "queue_depth": 32}}
    assert read(zero_optimization=zero).aio_config["queue_depth"] == 32
    assert "aio" in zero
