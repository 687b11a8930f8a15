"""The fixes that keep checkpoints whole. They come last, and so run around all the others."""

from .fix import ENGINE, Fix, Harm

_WRITERS = "runtime.checkpoint_engine"
_HAS_WRITER = ">=0.17.1"
_HAS_UNIVERSAL_3 = ">=0.14.5"

FIXES = (
    Fix(
        name="universal-resume",
        function="checkpoints.universal.resume_stage_3",
        inside_deepspeed=ENGINE,
        targets="*.load_checkpoint *._load_checkpoint *._load_zero_checkpoint "
        "~_load_universal_checkpoint ~load_hp_checkpoint_state ~sub_group_to_group_id",
        harm=Harm.WRONG,
        symptom="A [universal checkpoint](checkpoints.md#universal-checkpoints) does not resume "
        "with NVMe offload. Before 0.20.4, ZeRO-3 gives every group the first one's learning rate "
        "and weight decay, or loads only the first sub-group. Before 0.18, the resumed run's "
        "ranks all save their models into one file.",
        releases=_HAS_UNIVERSAL_3,
    ),
    Fix(
        name="atomic-save",
        function="checkpoints.saving.save_atomically",
        inside_deepspeed=ENGINE,
        targets="*.save_checkpoint *.save_16bit_model *._copy_recovery_script *._take_model_step "
        "*._checkpoint_tag_validation *.destroy checkpoint_engine makedirs",
        harm=Harm.WRONG,
        symptom="A save that fails or is killed destroys the earlier checkpoint of its tag, or "
        "leaves a mix of the two. [Saves](checkpoints.md#saving) are now atomic and durable.",
    ),
    Fix(
        name="checked-load",
        function="checkpoints.loading.check_before_loading",
        inside_deepspeed=ENGINE,
        targets="*.load_checkpoint *.load_universal_checkpoint has_moe_layers load_dir",
        harm=Harm.WRONG,
        symptom="A damaged or incomplete checkpoint loads with no error, or fails when some "
        "weights have changed. A mistyped tag gives a bare `AssertionError`.",
    ),
    Fix(
        name="torch-load",
        function="checkpoints.reading.load_no_code",
        inside_deepspeed=f"{ENGINE} {_WRITERS}.torch_checkpoint_engine "
        f"{_WRITERS}.fast_checkpoint_engine {_WRITERS}.nebula_checkpoint_engine inference.engine "
        "module_inject.replace_module inference.v2.checkpoint.huggingface_engine "
        "checkpoint.deepspeed_checkpoint checkpoint.zero_checkpoint checkpoint.utils "
        "checkpoint.universal_checkpoint checkpoint.ds_to_universal checkpoint.autoep_universal "
        "checkpoint.reshape_3d_utils utils.zero_to_fp32",
        targets="torch load *._load_zero_checkpoint",
        harm=Harm.WRONG,
        symptom="Loading a checkpoint runs any code that it holds, or on torch 2.6 and later "
        "refuses DeepSpeed's own classes. It now [takes data alone](checkpoints.md#code-in-files).",
    ),
    Fix(
        name="universal-convert",
        function="checkpoints.converter.convert_any_state",
        inside_deepspeed=f"{ENGINE} checkpoint.utils checkpoint.ds_to_universal",
        targets="~fp32_flat_groups ~extract_zero_shards_stage3",
        harm=Harm.STOPS,
        symptom="`ds_to_universal` cannot read optimizer state that was on disk. Before 0.20.4, "
        "it fails on Windows, and on a path with brackets. Before 0.18, it also fails on a ZeRO-3 "
        "checkpoint with several groups or sub-groups.",
        releases=_HAS_UNIVERSAL_3,
    ),
    Fix(
        name="atomic-convert",
        function="checkpoints.outputs.replace_whole",
        inside_deepspeed=f"{ENGINE} utils.zero_to_fp32 checkpoint.ds_to_universal",
        targets="convert_zero_checkpoint_to_fp32_state_dict parse_model_states main "
        "parse_arguments extract_zero_shards input_folder output_folder",
        harm=Harm.WRONG,
        symptom="A run of `zero_to_fp32` or `ds_to_universal` that fails or is killed destroys "
        "the earlier output, or leaves a mix of the two. Before 0.20.3, a stale "
        "`pytorch_model.bin` stays beside new shards, and transformers then loads it.",
    ),
    Fix(
        name="writer-stages",
        function="checkpoints.writers.write_whole_files",
        inside_deepspeed=f"{_WRITERS}.utils",
        targets="create_checkpoint_engine config_params optimize_dp_state logger "
        "create_data_parallel_writer_config ~is_data_parallel_writer ~DataParallelWriterConfig",
        harm=Harm.WRONG,
        symptom="Below ZeRO-3, the fast checkpoint writer fails, or writes files that "
        "`load_checkpoint` does not find. It also fails without DeepSpeed's launcher.",
        releases=_HAS_WRITER,
    ),
    Fix(
        name="writer-retry",
        function="checkpoints.writers.recover_from_failure",
        inside_deepspeed=f"{_WRITERS}.fast_checkpoint_engine",
        targets="FastCheckpointEngine.save _writer ~_unaligned_drain ~_aio_fd",
        harm=Harm.STOPS,
        symptom="After one failed write, the fast checkpoint writer refuses every later save.",
        releases=_HAS_WRITER,
    ),
)
