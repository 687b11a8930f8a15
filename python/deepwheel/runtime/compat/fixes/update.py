"""The fixes that make an offloaded update fast, and its memory small."""

from .fix import CPU_ADAM, CPU_LION, ENGINE, Fix, Harm

_ZERO2, _ZERO3 = "runtime.zero.stage_1_and_2", "runtime.zero.stage3"
_SWAP = "runtime.swap_tensor"

FIXES = (
    Fix(
        name="state-precision",
        function="optimizers.precision.add_settings",
        inside_deepspeed=f"{CPU_ADAM} {CPU_LION} ops.adagrad.cpu_adagrad ops.adam.fused_adam "
        f"ops.lion.fused_lion {ENGINE}",
        targets="*.__init__ DeepSpeedEngine._configure_optimizer",
        harm=Harm.WRONG,
        symptom="bfloat16 master weights and moments round to nearest, which drops small steps "
        "and keeps the second moment from decaying. They now "
        "[round stochastically](optimizers.md#stochastic-rounding), and Adam offers "
        "[moments in 8 bits](optimizers.md#moments-in-8-bits).",
    ),
    Fix(
        name="packed-moments",
        function="optimizers.windows.reach_packed_moments",
        inside_deepspeed=f"utils.tensor_fragment runtime.bf16_optimizer {_ZERO2} {_ZERO3}",
        targets="get_full_hp_param set_full_hp_param *._link_all_hp_params hp_fragment_address "
        "optim_fragment grad_position",
        harm=Harm.LACKS,
        symptom="`safe_get_full_optimizer_state` and its relatives know nothing of moments in 8 "
        "bits.",
    ),
    Fix(
        name="bucket-size",
        function="update.buffers.cap_buckets",
        inside_deepspeed=f"{_ZERO2} {_ZERO3}",
        targets="*._setup_for_real_optimizer reduce_bucket_size bit16_groups_flat fp16_groups",
        harm=Harm.LACKS,
        symptom="ZeRO allocates a bucket for 500 million gradients, however few are trained.",
    ),
    Fix(
        name="swap-buffer-size",
        function="update.buffers.grow_parameter_buffers",
        inside_deepspeed=f"{_SWAP}.partitioned_param_swapper",
        targets="*._configure_aio *.reserve_partitioned_swap_space *.swap_out_partitioned_params "
        "*.available_swap_in_buffers *.get_buffer *.swap_into_buffer available_buffer_ids "
        "param_buffer_count elements_per_buffer aligned_elements_per_buffer",
        harm=Harm.STOPS,
        symptom="With parameters on NVMe, the default buffers lock 1 GB for any model, and still "
        "cannot take a parameter of over 100 million values, or more than five at a time.",
    ),
    Fix(
        name="swap-master-dtype",
        function="update.buffers.keep_swapped_dtype",
        inside_deepspeed=f"{_SWAP}.optimizer_utils",
        targets="SwapTensorContext.release_memory compute_tensor",
        harm=Harm.STOPS,
        symptom="bfloat16 master weights on NVMe turn into float32 when they are first swapped "
        "out, and the next swap fails.",
        releases=">=0.18.3",
    ),
    Fix(
        name="light-hooks",
        function="update.hooks.lighten",
        inside_deepspeed="runtime.zero.parameter_offload runtime.zero.partition_parameters "
        "runtime.zero.partitioned_param_coordinator",
        targets="*.setup_zero_stage3_hooks print_rank_0 iter_params ds_external_parameters",
        harm=Harm.LACKS,
        symptom="ZeRO-3's hooks ask for the rank, name each parameter and inspect a function's "
        "signature every time that they run.",
    ),
    Fix(
        name="two-pass-update",
        function="update.connect.in_two_passes",
        inside_deepspeed=f"{ENGINE} {_ZERO2} {_ZERO3}",
        targets="*._configure_zero_optimizer *.zero_use_cpu_optimizer *.copy_grads_in_partition "
        "*.partition_grads *.reduce_independent_p_g_buckets_and_remove_grads "
        "*.initialize_optimizer_states *.unscale_and_clip_grads *._optimizer_step *._post_step "
        "*._prepare_sub_group *._release_sub_group *._create_fp32_partitions "
        "*._reassign_or_swap_out_partitioned_parameters *._swap_in_sub_group_to_flat_buffer "
        "*._setup_for_real_optimizer *._configure_tensor_swapping *.reset_cpu_buffers "
        "*.get_data_parallel_partitions "
        "*.has_overflow norm_for_param_grads grad_position parallel_partitioned_bit16_groups "
        "~forward_hooks ~backward_hooks ~partition_all_parameters "
        "__param_id_to_grad_partition sequence_parallel_size ~SwapBufferManager ~_get_swap_paths",
        harm=Harm.LACKS,
        symptom="An offloaded update passes over the gradients and weights about ten times, and "
        "keeps several copies of them. It now takes [two passes](offload.md#how-an-update-runs).",
    ),
)
