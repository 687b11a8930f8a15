"""The fixes to training under less common settings and arguments."""

from .fix import ENGINE, Fix, Harm

_ZERO2, _ZERO3 = "runtime.zero.stage_1_and_2", "runtime.zero.stage3"

FIXES = (
    Fix(
        name="autocast-zero",
        function="parts.autocast.scale_under_zero",
        inside_deepspeed=f"{ENGINE} {_ZERO3}",
        targets="*._configure_zero_optimizer *._load_zero_checkpoint torch_autocast_gradscaler "
        "*._overflow_check_and_loss_scale_update ~DynamicLossScaler ~check_grad_overflow",
        harm=Harm.WRONG,
        symptom="Under ZeRO with `torch_autocast` in float16, gradients are clipped while they are "
        "still scaled, so the model hardly learns, and an overflow skips only part of a step. "
        "Before 0.17.6, ZeRO-1 and 2 clip that way in bfloat16 too, and ZeRO-3 scales no loss.",
        releases=">=0.17.2",
    ),
    Fix(
        name="autocast-no-zero",
        function="parts.autocast.scale_without_zero",
        inside_deepspeed=ENGINE,
        targets="*._take_model_step *.load_checkpoint *.torch_autocast_dtype overflow",
        harm=Harm.WRONG,
        symptom="Without ZeRO, `torch_autocast` in float16 scales no loss before 0.18. Later, a "
        "skipped step counts as taken, and a checkpoint lacks the scale.",
        releases=">=0.17.2",
    ),
    Fix(
        name="autocast-gathers",
        function="parts.autocast.gather_uncast",
        inside_deepspeed="runtime.zero.partition_parameters",
        targets="get_allgather_dtype",
        harm=Harm.STOPS,
        symptom="With `torch_autocast`, ZeRO-3 fails to gather weights on several ranks.",
        releases=">=0.17.2,<0.17.5",
    ),
    Fix(
        name="offload-ratio",
        function="parts.partial_offload.share_settings_and_state",
        inside_deepspeed=_ZERO3,
        targets="*._optimizer_step backup_optimizer ~adam_w_mode",
        harm=Harm.WRONG,
        symptom="With `offload_optimizer.ratio` below 1, the weights that stay on the GPU ignore "
        "the scheduler and `adam_w_mode`, and a checkpoint lacks their optimizer state.",
        releases=">=0.12.3,<0.20.2",
    ),
    Fix(
        name="elastic-state",
        function="parts.elastic.resume_exactly",
        inside_deepspeed=_ZERO2,
        targets="*._get_state_without_padding *.state_dict *._load_legacy_checkpoint "
        "elastic_checkpoint BASE_OPTIMIZER_STATE_STEP GROUP_PADDINGS",
        harm=Harm.WRONG,
        symptom="With `elastic_checkpoint`, ZeRO-1 and 2 fail to save or load the state of most "
        "optimizers, or resume with the first learning rate. Before 0.13.2, several ranks load "
        "moments into the wrong places.",
    ),
    Fix(
        name="predivide",
        function="parts.reduction.divide_once",
        inside_deepspeed=_ZERO3,
        targets="gradient_predivide_factor dp_process_group",
        harm=Harm.WRONG,
        symptom="Under ZeRO-3, a `gradient_predivide_factor` that is the number of ranks makes the "
        "gradients that many times too small.",
        releases="<0.20.2",
    ),
    Fix(
        name="zero3-buckets",
        function="parts.reduction.empty_reduced_buckets",
        inside_deepspeed=_ZERO3,
        targets="*.__reduce_and_partition_ipg_grads ipg_buckets elements",
        harm=Harm.WRONG,
        symptom="Under ZeRO-3 with `reduce_scatter` off, later steps get an earlier step's "
        "gradients.",
        releases=">=0.17.2,<0.17.3",
    ),
    Fix(
        name="zero3-dtypes",
        function="parts.gathering.fetch_by_dtype",
        inside_deepspeed="runtime.zero.partition_parameters",
        targets="Init._convert_to_deepspeed_param all_gather_coalesced MultipleAllGatherHandles",
        harm=Harm.STOPS,
        symptom="On several ranks, ZeRO-3 fails on a model whose weights have different dtypes.",
        releases=">=0.17.2,<0.17.5",
    ),
    Fix(
        name="large-gradients",
        function="parts.reduction.file_large_gradients",
        inside_deepspeed=_ZERO2,
        targets="*.reduce_independent_p_g_buckets_and_remove_grads extra_large_param_to_reduce "
        "get_param_comm_dtype",
        harm=Harm.STOPS,
        symptom="With `communication_data_type` or `torch_autocast`, ZeRO-1 and 2 fail on a "
        "parameter that is larger than `reduce_bucket_size`.",
        releases=">=0.17.2,<0.18.2",
    ),
    Fix(
        name="small-groups",
        function="parts.reduction.give_scalar_norms",
        inside_deepspeed=_ZERO2,
        targets="*.get_grad_norm_direct",
        harm=Harm.STOPS,
        symptom="ZeRO-1 and 2 fail if a parameter group is so small that a rank holds none of it.",
        releases=">=0.13.2,<0.13.3",
    ),
    *(
        Fix(
            name=name,
            function=f"parts.reduction.{function}",
            inside_deepspeed=_ZERO2,
            targets="*.average_tensor *.reduce_ipg_grads reduction_stream ~is_synchronized_device",
            harm=Harm.WRONG,
            symptom="With `overlap_comm` on a GPU, ZeRO-1 and 2 may write gradients into a buffer "
            "that is still being averaged.",
            releases=releases,
        )
        for name, function, releases in (
            ("old-overlap", "wait_for_other_buffer", "<0.14.3"),
            ("overlap", "wait_for_same_buffer", ">=0.17.2,<0.17.5"),
        )
    ),
    Fix(
        name="immediate-sums",
        function="parts.reduction.add_each_gradient_once",
        inside_deepspeed="runtime.bf16_optimizer",
        targets="*.accumulate_hp_grads_and_remove_lp *._update_hp_grad clear_lp_grads",
        harm=Harm.WRONG,
        symptom="With `bf16.immediate_grad_update`, a layer that runs twice under reentrant "
        "gradient checkpointing has its first gradient counted twice. On 0.14.1 the setting "
        "raises `AttributeError`.",
        releases=">=0.13.3,<0.19.8,!=0.14.2,!=0.14.3,!=0.14.4,!=0.14.5,!=0.15.0,!=0.15.1",
    ),
    Fix(
        name="empty-gradients",
        function="parts.empty_weights.skip_in_overflow_check",
        inside_deepspeed=_ZERO2,
        targets="DeepSpeedZeroOptimizer._has_inf_or_nan",
        harm=Harm.STOPS,
        symptom="In float16, ZeRO-1 and 2 fail on a parameter with no elements.",
        releases=">=0.13.3,<0.19.6",
    ),
    Fix(
        name="empty-shapes",
        function="parts.empty_weights.keep_shapes",
        inside_deepspeed=f"{_ZERO2} runtime.bf16_optimizer runtime.fp16.fused_optimizer",
        targets="_unflatten_dense_tensors",
        harm=Harm.STOPS,
        symptom="On older versions of torch, a matrix with no elements becomes a vector under "
        "ZeRO-1 and 2, and in 16 bits.",
        releases="<0.19.8",
    ),
    Fix(
        name="empty-weights",
        function="parts.empty_weights.fetch_without_gathering",
        inside_deepspeed="runtime.zero.partitioned_param_coordinator",
        targets="PartitionedParameterCoordinator.fetch_sub_module iter_params ZeroParamStatus "
        "get_accelerator",
        harm=Harm.STOPS,
        symptom="ZeRO-3 fails on a module whose own parameters have no elements.",
    ),
    Fix(
        name="own-cpu-lion",
        function="parts.arguments.accept_cpu_lion",
        inside_deepspeed=ENGINE,
        targets="*._configure_optimizer *.zero_force_ds_cpu_optimizer",
        harm=Harm.STOPS,
        symptom="Offload refuses a `DeepSpeedCPULion` that is passed to `initialize()`.",
        releases="<0.17.6",
    ),
    Fix(
        name="bracket-paths",
        function="parts.arguments.find_files_literally",
        inside_deepspeed=ENGINE,
        targets="*._get_all_ckpt_names glob",
        harm=Harm.STOPS,
        symptom="A checkpoint does not load if its path or tag holds square brackets.",
        releases="<0.20.4",
    ),
    Fix(
        name="bracket-layers",
        function="parts.arguments.find_files_literally",
        inside_deepspeed="runtime.pipe.module",
        targets="PipelineModule.ckpt_layer_path_list glob",
        harm=Harm.STOPS,
        symptom="A pipeline's layers do not load if the checkpoint's path holds square brackets.",
    ),
)
