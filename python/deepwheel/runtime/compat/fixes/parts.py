"""The fixes to schedulers, data loaders and other parts around the engine."""

from .fix import ENGINE, Fix, Harm

_SCHEDULES = "runtime.lr_schedules"
_INIT = "runtime.zero.partition_parameters"
_HOOKS = "runtime.zero.parameter_offload"
_ZERO2, _ZERO3 = "runtime.zero.stage_1_and_2", "runtime.zero.stage3"
_PIPELINE = "runtime.pipe.engine"
_FRAGMENTS = "utils.tensor_fragment"

FIXES = (
    Fix(
        name="warmup-start",
        function="parts.schedules.start_low",
        inside_deepspeed=_SCHEDULES,
        targets="WarmupLR.__init__ min_lrs last_batch_iteration _last_lr",
        harm=Harm.WRONG,
        symptom="Before 0.15.3, the warm-up schedules take their first step at the full learning "
        "rate. On later releases `WarmupCosineLR` still does, for every group but the first.",
        releases="<0.19",
    ),
    Fix(
        name="warmup-groups",
        function="parts.schedules.keep_group_rates",
        inside_deepspeed=_SCHEDULES,
        targets="WarmupLR.__init__ warmup_max_lr get_torch_optimizer",
        harm=Harm.WRONG,
        symptom="`WarmupLR` with no `warmup_max_lr` gives every parameter group the first group's "
        "learning rate.",
        releases=">=0.17.2,<0.19.4",
    ),
    Fix(
        name="cosine-end",
        function="parts.schedules.end_cosine",
        inside_deepspeed=_SCHEDULES,
        targets="WarmupCosineLR.get_lr_ratio total_num_steps warmup_num_steps cos_min_ratio",
        harm=Harm.WRONG,
        symptom="`WarmupCosineLR` raises the learning rate again after `total_num_steps`, and "
        "divides by zero if the warm-up is that long.",
        releases=">=0.12.3,<0.19.3",
    ),
    Fix(
        name="one-cycle",
        function="parts.schedules.complete_one_cycle",
        inside_deepspeed=_SCHEDULES,
        targets="OneCycle._initialize_lr OneCycle._initialize_momentum OneCycle._get_scale_factor "
        "first_stair_count second_stair_count step_ratio total_size min_moms max_moms",
        harm=Harm.WRONG,
        symptom="`OneCycle` fails on a list of bounds for the parameter groups. Before 0.19.4 it "
        "also ignores its stair counts.",
        releases="<0.19.6",
    ),
    Fix(
        name="torch-schedulers",
        function="parts.schedules.unwrap_for_torch",
        inside_deepspeed=ENGINE,
        targets="*._scheduler_from_config *.scheduler_name lr_schedules ~get_torch_optimizer",
        harm=Harm.STOPS,
        symptom="A config that names one of torch's schedulers fails under ZeRO or in 16 bits.",
        releases="<0.20.4",
    ),
    Fix(
        name="scale-defaults",
        function="parts.loss_scale.use_documented_defaults",
        inside_deepspeed="runtime.config",
        targets="get_dynamic_loss_scale_args FP16_INITIAL_SCALE_POWER_DEFAULT",
        harm=Harm.WRONG,
        symptom="If `fp16` is enabled with no other setting, the loss scale starts at 2^32 instead "
        "of the documented 2^16, so the first dozen or more steps overflow and are skipped.",
        releases="<0.17.1",
    ),
    Fix(
        name="hysteresis",
        function="parts.loss_scale.follow_hysteresis",
        inside_deepspeed=ENGINE,
        targets="*._configure_fp16_optimizer *.dynamic_loss_scale_args FP16_Optimizer "
        "FP16_UnfusedOptimizer ~_update_scale ~cur_scale ~delayed_shift",
        harm=Harm.WRONG,
        symptom="Without ZeRO, `fp16.hysteresis` is ignored, and every overflow halves the loss "
        "scale.",
        releases="<0.19.9",
    ),
    Fix(
        name="reshuffle",
        function="parts.inputs.reshuffle",
        inside_deepspeed="runtime.dataloader",
        targets="DeepSpeedDataLoader._create_dataloader DistributedSampler data_sampler data",
        harm=Harm.WRONG,
        symptom="The loader that `initialize()` makes from `training_data` gives the same batches "
        "in the same order in every epoch.",
    ),
    Fix(
        name="integer-inputs",
        function="parts.inputs.keep_integers",
        inside_deepspeed=ENGINE,
        targets="*._cast_inputs_half",
        harm=Harm.WRONG,
        symptom="`fp16.auto_cast` turns integer inputs into float16, which changes most of those "
        "above 2048.",
        releases="<0.15.3",
    ),
    Fix(
        name="init-dtypes",
        function="parts.zero_init.keep_given_dtypes",
        inside_deepspeed=_INIT,
        targets="zero_wrapper_for_fp_tensor_constructor target_fp_dtype "
        "*._add_tensor_creation_wrappers *._remove_tensor_creation_wrappers",
        harm=Harm.WRONG,
        symptom="Under `zero.Init`, a tensor made with `dtype=torch.float32` is rounded to 16 "
        "bits. A table of positions then has wrong entries, from position 257 on in bfloat16.",
        releases="<0.20.3",
    ),
    Fix(
        name="init-values",
        function="parts.zero_init.keep_given_values",
        inside_deepspeed=_INIT,
        targets="get_new_tensor_fn_for_dtype",
        harm=Harm.WRONG,
        symptom="Under `zero.Init`, `torch.Tensor([2, 3])` is two rows of uninitialized memory, "
        "and `torch.Tensor([0.5])` raises an error.",
    ),
    Fix(
        name="init-mixins",
        function="parts.zero_init.restore_inheritance",
        inside_deepspeed=_INIT,
        targets="*.unpatch_init_and_builtins get_all_subclasses",
        harm=Harm.WRONG,
        symptom="After `zero.Init`, a module class that inherits `__init__` from a mixin no longer "
        "runs it.",
        releases=">=0.15.1,<0.17.6",
    ),
    Fix(
        name="gather-waits",
        function="parts.gathering.wait_for_each",
        inside_deepspeed=_INIT,
        targets="Init._allgather_params_coalesced ds_process_group",
        harm=Harm.WRONG,
        symptom="Over gloo, `GatheredParameters` can hand out ZeRO-3's weights before they have "
        "arrived. Before 0.19.3, it also fails on weights of different dtypes.",
        releases="<0.19.8",
    ),
    Fix(
        name="nested-gathers",
        function="parts.gathering.allow_nesting",
        inside_deepspeed=_INIT,
        targets="GatheredParameters.__enter__ GatheredParameters.__exit__ has_been_updated",
        harm=Harm.WRONG,
        symptom="A `GatheredParameters` inside another empties the weights that both name, and "
        "drops the outer one's edits.",
        releases="<0.19.4",
    ),
    Fix(
        name="gathered-edits",
        function="parts.gathering.keep_edits",
        inside_deepspeed=_INIT,
        targets="GatheredParameters.__enter__ GatheredParameters.__exit__ src_rank ~_z3_optimizer",
        harm=Harm.WRONG,
        symptom="Under ZeRO-3, the next step undoes a change that is made after `initialize()` "
        "inside `GatheredParameters(..., modifier_rank=0)`.",
    ),
    Fix(
        name="zero3-containers",
        function="parts.module_hooks.follow_containers",
        inside_deepspeed=f"{_HOOKS} runtime.zero.utils",
        targets="isinstance_namedtuple is_builtin_type",
        harm=Harm.WRONG,
        symptom="Under ZeRO-3, what a module adds to or removes from a list argument is lost, and "
        "`backward()` fails on a module that returns a dataclass.",
    ),
    Fix(
        name="module-ids",
        function="parts.module_hooks.rename_ids",
        inside_deepspeed=f"{_HOOKS} runtime.zero.partitioned_param_coordinator utils.debug",
        targets="id",
        harm=Harm.WRONG,
        symptom="ZeRO-3 overwrites a module's own attribute `id` with a number.",
        releases="<0.16.4",
        before_import=True,
    ),
    Fix(
        name="zero3-skips",
        function="parts.module_hooks.drop_unused_prefetches",
        inside_deepspeed="runtime.zero.partitioned_param_coordinator",
        targets="*.reset_step *.release_and_reset_all __inflight_param_registry",
        harm=Harm.STOPS,
        symptom='ZeRO-3 raises "still have inflight params" when a step skips a module that '
        "earlier steps ran.",
        releases="<0.15.3",
    ),
    Fix(
        name="zero3-eval",
        function="parts.module_hooks.allow_eval_mode",
        inside_deepspeed=_HOOKS,
        targets="*.get_param_coordinator *.pre_sub_module_backward_function "
        "*.post_sub_module_backward_function",
        harm=Harm.STOPS,
        symptom="ZeRO-3 refuses `backward()` through a module in eval mode, such as a frozen "
        "encoder.",
        releases="<0.15.4",
    ),
    Fix(
        name="zero3-late-modules",
        function="parts.module_hooks.allow_late_modules",
        inside_deepspeed=ENGINE,
        targets="*.forward *.zero_optimization_partition_weights _in_forward",
        harm=Harm.STOPS,
        symptom="On torch 2.5 and later, ZeRO-3 fails once a module is added after `initialize()`.",
        releases="<0.19.1",
    ),
    Fix(
        name="zero3-linear",
        function="parts.module_hooks.complete_linear",
        inside_deepspeed="runtime.zero.linear",
        targets="zero3_linear_wrap",
        harm=Harm.STOPS,
        symptom="After `zero.Init`, `backward()` fails on a linear layer whose input is a vector. "
        "Before 0.17.4, it also fails on one that trains only its bias.",
        releases="<0.19.4",
    ),
    Fix(
        name="offload-states",
        function="parts.offload_states.keep_layout",
        inside_deepspeed=_ZERO3,
        targets="*.offload_states *.reload_states get_mapping_to_flat_buffer fp16_groups",
        harm=Harm.WRONG,
        symptom="ZeRO-3's `offload_states()` fails on a model with frozen weights. Before 0.16.5, "
        "`reload_states()` also scrambles the weights if there are several parameter groups.",
        releases=">=0.15.2",
    ),
    Fix(
        name="round-robin",
        function="parts.fragments.follow_round_robin",
        inside_deepspeed=_ZERO2,
        targets="*._link_all_hp_params bit16_groups round_robin_bit16_groups",
        harm=Harm.WRONG,
        symptom="With `round_robin_gradients` on several ranks, `safe_get_full_grad` and its "
        "relatives read and write other parameters' values.",
    ),
    Fix(
        name="live-moments",
        function="parts.fragments.follow_optimizer_state",
        inside_deepspeed=f"{_FRAGMENTS} {_ZERO2} runtime.bf16_optimizer",
        targets="get_full_hp_param set_full_hp_param hp_fragment_address optim_fragment "
        "param_group_index DeepSpeedZeroOptimizer._link_all_hp_params "
        "BF16_Optimizer._link_all_hp_params",
        harm=Harm.STOPS,
        symptom="Under ZeRO-1 and ZeRO-2, `safe_get_full_optimizer_state` fails once an engine "
        "that has trained loads a checkpoint.",
        releases="<0.20.2",
    ),
    Fix(
        name="bf16-fragments",
        function="parts.fragments.use_accumulated_gradients",
        inside_deepspeed=_FRAGMENTS,
        targets="safe_get_full_grad ~_hp_grad",
        harm=Harm.WRONG,
        symptom="In bfloat16 with float32 accumulation, `safe_set_full_grad` has no effect. Before "
        "0.19.8, `safe_get_full_grad` gives only this rank's last batch.",
    ),
    Fix(
        name="uneven-fragments",
        function="parts.fragments.set_uneven_shares",
        inside_deepspeed=_ZERO3,
        targets="*.set_full_hp_param *._get_fp32_opt_state_partition "
        "*._swappable_optimizer_subgroup *._optimizer_states_and_gradient_swap_out",
        harm=Harm.STOPS,
        symptom="Under ZeRO-3, `safe_set_full_fp32_param` and its relatives fail on a tensor whose "
        "size is not a multiple of the number of ranks.",
    ),
    Fix(
        name="disk-fragments",
        function="parts.fragments.reach_the_disk",
        inside_deepspeed=_ZERO3,
        targets="*._get_fp32_opt_state_partition *._optimizer_states_and_gradient_swap_in "
        "*._optimizer_states_and_gradient_swap_out ~_get_param_swap_info ~unswapped_gradients",
        harm=Harm.STOPS,
        symptom="With the optimizer on NVMe, `safe_get_full_fp32_param` and its relatives raise "
        "`TypeError`.",
        releases="<0.16.9",
    ),
    Fix(
        name="set-gradient-norms",
        function="parts.fragments.renew_offloaded_norms",
        inside_deepspeed=f"{_ZERO2} {_ZERO3}",
        targets="*._link_all_hp_params *.set_fp32_grad_for_param *.set_local_grad_for_param "
        "norm_for_param_grads params_in_partition grad_position ~set_full_hp_grad",
        harm=Harm.WRONG,
        symptom="With the optimizer offloaded, a gradient from `safe_set_full_grad` is clipped by "
        "the norm of the gradient that it replaced.",
        releases=">=0.15.3",
    ),
    Fix(
        name="unsynced-loss",
        function="parts.pipeline.divide_unsynced_loss",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine.backward inside_no_sync_ctxt enable_backward_allreduce "
        "scale_wrt_gas do_gradient_reduction",
        harm=Harm.WRONG,
        symptom="Under `no_sync()`, and in every pipeline, the loss is not divided by "
        "`gradient_accumulation_steps`. Those batches' gradients are that many times too large.",
        releases=">=0.16,<0.18.3",
    ),
    Fix(
        name="pipeline-backward",
        function="parts.pipeline.own_the_backward",
        inside_deepspeed=_PIPELINE,
        targets="*._exec_backward_pass _INSTRUCTION_MAP BackwardPass ~_running_engine_backward",
        harm=Harm.WRONG,
        symptom="A pipeline of several stages fails in `backward()`. Under ZeRO-1 it runs, and "
        "divides the gradients by `gradient_accumulation_steps` again at each stage.",
        releases=">=0.18.3,<0.18.5",
    ),
    Fix(
        name="pipeline-clipping",
        function="parts.pipeline.clip_all_stages",
        inside_deepspeed=_PIPELINE,
        targets="num_stages is_model_parallel get_pipe_parallel_group ~clip_fp32_gradients "
        "~ds_pipe_replicated",
        harm=Harm.WRONG,
        symptom="In float32 without ZeRO, a pipeline clips by the norm of its first stage alone.",
    ),
    Fix(
        name="pipeline-eval",
        function="parts.pipeline.evaluate_as_many",
        inside_deepspeed=_PIPELINE,
        targets="*.eval_batch num_micro_batches micro_batches",
        harm=Harm.WRONG,
        symptom="A pipeline's `eval_batch` divides the loss by `num_micro_batches`, but does not "
        "run that many.",
        releases=">=0.13,<0.15.2",
    ),
    Fix(
        name="pipeline-segments",
        function="parts.pipeline.train_first_segment",
        inside_deepspeed=_PIPELINE,
        targets="*.train_batch activation_checkpoint_interval activation_checkpoint_func "
        "non_reentrant_checkpoint ds_checkpointing",
        harm=Harm.WRONG,
        symptom="If `activation_checkpoint_interval` is given to `PipelineModule` and not in the "
        "config, the first layers get no gradients and never train.",
        releases="<0.19.4",
    ),
    Fix(
        name="universal-rest",
        function="parts.universal.load_the_rest",
        inside_deepspeed=ENGINE,
        targets="*._load_checkpoint *.load_universal_checkpoint has_moe_layers "
        "mp_world_size ~frozen_param_fragments",
        harm=Harm.WRONG,
        symptom="Loading a universal checkpoint leaves frozen weights as they were. Before 0.20.2 "
        "it also leaves buffers, such as a batch norm's statistics.",
    ),
    Fix(
        name="universal-load",
        function="parts.universal.load_moments",
        inside_deepspeed=ENGINE,
        targets="*._load_zero_checkpoint *.load_universal_checkpoint global_steps skipped_steps "
        "~optim_fragment ~hp_fragment_address",
        harm=Harm.STOPS,
        symptom="Before 0.14.1, a universal checkpoint loads only under Megatron. On later "
        "releases, ZeRO-3 cannot load one on torch 2.6 and later.",
        releases="<0.16",
    ),
    Fix(
        name="universal-views",
        function="parts.universal.keep_the_views",
        inside_deepspeed="runtime.base_optimizer",
        targets="map_to_flat_opt_states ~hp_fragment ~set_optim_state_fragment",
        harm=Harm.WRONG,
        symptom="Once stage 1 or 2 has loaded a universal checkpoint, a second load keeps the "
        "weights that it had. `safe_get_full_fp32_param` returns one of Adam's moments, and "
        "`safe_set_full_fp32_param` overwrites it.",
        releases=">=0.14.1,<0.19.7",
    ),
)
