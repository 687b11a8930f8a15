"""The fixes that make the engine and ZeRO give plain torch's result."""

from .fix import ENGINE, Fix, Harm

_ZERO2, _ZERO3 = "runtime.zero.stage_1_and_2", "runtime.zero.stage3"
_FUSED, _UNFUSED = "runtime.fp16.fused_optimizer", "runtime.fp16.unfused_optimizer"
_BF16 = "runtime.bf16_optimizer"
_BUCKETS = (
    "*.reduce_independent_p_g_buckets_and_remove_grads *.independent_gradient_partition_epilogue"
)
_MASTERS = (
    "param_names seq_data_parallel_group ~single_partition_of_fp32_groups ~bit16_groups "
    "~round_robin_bit16_groups ~fp32_partitioned_groups_flat ~partition_numel "
    "~fp32_groups_flat_partition ~bf16_groups_flat ~fp32_groups_flat ~bit16_groups_flat "
    "~fp32_groups ~real_dp_process_group"
)

_GRADIENTS = (
    Fix(
        name="offload-sums",
        function="update.zero2.sum_for_any_optimizer",
        inside_deepspeed=_ZERO2,
        targets="*.copy_grads_in_partition *.independent_gradient_partition_epilogue *.step "
        "*.get_param_gradient_attribute *.clear_grad_attribute grad_position norm_for_param_grads "
        "local_overflow",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 and 2 with offload, a layer that sits out a batch gets an old "
        "gradient again, or loses its new one. With a boundary set by hand, or two `backward()` "
        "calls, only the last batch counts. From 0.15.2 to 0.18.9, ZeRO-2 counts only the first "
        "and the last of three or more accumulated batches.",
        releases="<0.20.2",
    ),
    Fix(
        name="zero2-sums",
        function="training.zero2.keep_the_sums",
        inside_deepspeed=_ZERO2,
        targets="*.independent_gradient_partition_epilogue *.get_flat_partition all_grad_tensors "
        "averaged_gradients param_group_idx first_offset",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 and 2, only the last of two `backward()` calls before a step counts. "
        "Before 0.18.3, ZeRO-2 counts only the last accumulated batch.",
        releases=">=0.17.6,<0.20.2",
    ),
    Fix(
        name="zero3-sums",
        function="training.zero3.sum_by_parameter",
        inside_deepspeed=_ZERO3,
        targets="*.partition_grads *._pre_step micro_step_id __param_id_to_grad_partition "
        "reduce_and_partition_stream pre_backward post_backward",
        harm=Harm.WRONG,
        symptom="Under ZeRO-3, a layer that sits out a batch gets an old gradient again, or under "
        "offload loses its new one.",
        releases="<0.20.2",
    ),
    Fix(
        name="swapped-weights",
        function="offload.parameters.copy_out_of_buffers",
        inside_deepspeed="runtime.zero.partition_parameters",
        targets="NoGatherHandle.__init__ NoGatherCoalescedHandle.__init__ final_location",
        harm=Harm.WRONG,
        symptom="With parameters on NVMe and one rank on the CPU, `backward()` may multiply by "
        "another layer's weights.",
    ),
    Fix(
        name="prefetch-once",
        function="offload.parameters.fetch_once",
        inside_deepspeed="runtime.swap_tensor.partitioned_param_swapper",
        targets="AsyncPartitionedParameterSwapper.swap_in",
        harm=Harm.STOPS,
        symptom='With parameters on NVMe, a step may raise "already assigned swap buffer".',
        releases="<0.20.2",
    ),
    Fix(
        name="reads-in-flight",
        function="offload.parameters.finish_reads",
        inside_deepspeed="runtime.swap_tensor.partitioned_param_swapper",
        targets="*.remove_partition_and_release_buffers *.synchronize_reads INFLIGHT",
        harm=Harm.WRONG,
        symptom="A parameter on NVMe that is still being read at a step may get another's values.",
    ),
    Fix(
        name="zero3-retain-graph",
        function="training.retain_graph.gather_again",
        inside_deepspeed=ENGINE,
        targets="*.backward retain_graph ~applied_pre_backward_ref_cnt ~ds_grads_remaining",
        harm=Harm.STOPS,
        symptom="Under ZeRO-3, a second `backward()` through a retained graph finds empty weights.",
    ),
    Fix(
        name="bf16-retain-graph",
        function="training.retain_graph.pass_it_on",
        inside_deepspeed=ENGINE,
        targets="*.backward retain_graph BF16_Optimizer",
        harm=Harm.STOPS,
        symptom="In bfloat16 without ZeRO, `retain_graph=True` is ignored.",
        releases="<0.16.5",
    ),
    Fix(
        name="gradient-hooks",
        function="training.hooks.broadcast_values",
        inside_deepspeed="comm.torch",
        targets="TorchBackend.broadcast",
        harm=Harm.WRONG,
        symptom="`initialize()` drops the hooks on a parameter's gradient, such as one that masks "
        "rows.",
        releases="<0.13.3",
    ),
    Fix(
        name="second-gradient",
        function="training.buckets.accept_second_gradient",
        inside_deepspeed=f"{_ZERO2} {_ZERO3}",
        targets=f"{_BUCKETS} *._release_ipg_buffers grads_in_partition_offset",
        harm=Harm.STOPS,
        symptom="Under ZeRO-2 and 3 with reentrant gradient checkpointing, a layer that runs "
        'twice, as for a pair of inputs, raises "Gradient computed twice" or a bare '
        "`AssertionError`.",
    ),
    Fix(
        name="zero1-overlap",
        function="training.buckets.reduce_the_rest",
        inside_deepspeed=_ZERO2,
        targets=f"{_BUCKETS} params_already_reduced overlap_comm",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 with `overlap_comm`, a layer that sits out the last accumulated "
        "batch is not averaged over the ranks, and under offload loses its gradient.",
    ),
    Fix(
        name="ranks-differ",
        function="training.buckets.line_up_ranks",
        inside_deepspeed=f"{_ZERO2} {_ZERO3}",
        targets=f"{_BUCKETS} *.fill_grad_accum_attribute bit16_groups_flat dp_process_group",
        harm=Harm.WRONG,
        symptom="When the ranks run different layers, ZeRO averages gradients that do not belong "
        "together, or ends the process. [One case is still refused](training.md#limits).",
    ),
    Fix(
        name="late-boundary",
        function="training.boundary.reduce_before_step",
        inside_deepspeed=ENGINE,
        targets="*.allreduce_gradients *._take_model_step _is_gradient_accumulation_boundary",
        harm=Harm.WRONG,
        symptom="When `set_gradient_accumulation_boundary(True)` comes after the last "
        "`backward()`, the step uses gradients that the ranks have not averaged, or none, or "
        "raises `KeyError`.",
    ),
    Fix(
        name="any-forward",
        function="training.boundary.prepare_any_backward",
        inside_deepspeed=ENGINE,
        targets="*.backward ZeROOptimizer BF16_Optimizer ~clear_lp_grads",
        harm=Harm.WRONG,
        symptom="When the loss does not come from calling the engine, as with `engine.module(x)` "
        "or another method of the model, some accumulated batches count twice or are lost.",
        releases=">=0.18.3",
    ),
    Fix(
        name="zero1-fp32-sums",
        function="training.zero2.reduce_in_place",
        inside_deepspeed=_ZERO2,
        targets="*.get_gradient_for_reduction *.reduce_ready_partitions_and_remove_grads "
        "use_grad_accum_attribute grad_accum",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 with `grad_accum_dtype` fp32, each rank steps with its own "
        "gradients.",
        releases="<0.19.8",
    ),
    Fix(
        name="zero1-leftovers",
        function="training.zero2.drop_reduced",
        inside_deepspeed=_ZERO2,
        targets="*.independent_gradient_partition_epilogue *.free_grad_in_param_list "
        "use_grad_accum_attribute",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 with `grad_accum_dtype` fp32 and several ranks, the first of two "
        "`backward()` calls on one graph counts again.",
        releases=">=0.18.5",
    ),
    Fix(
        name="cpu-scattered",
        function="training.zero2.split_by_dtype",
        inside_deepspeed=_ZERO2,
        targets="split_half_float_double",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 and 2 on the CPU, ranks do not average gradients that are not "
        "contiguous. Before 0.13 that is every run under ZeRO-1.",
        releases="<0.19.8",
    ),
    *(
        Fix(
            name=name,
            function="training.zero2.detach_flat_weights",
            inside_deepspeed=_ZERO2,
            targets="*.flatten_dense_tensors_aligned",
            harm=Harm.STOPS,
            symptom="Under ZeRO-1 and 2, several ranks on the CPU fail in their first step.",
            releases=releases,
        )
        for name, releases in (("old-flat-weights", "<0.13"), ("flat-weights", ">=0.18.6,<0.19"))
    ),
    Fix(
        name="bf16-ranks",
        function="training.no_zero.reduce_the_sums",
        inside_deepspeed=ENGINE,
        targets="*.buffered_allreduce_fallback BF16_Optimizer ~get_grads_for_reduction",
        harm=Harm.WRONG,
        symptom="In bfloat16 without ZeRO, each rank steps with its own gradients.",
        releases="<0.13.3",
    ),
    Fix(
        name="bf16-last-batch",
        function="training.no_zero.sum_before_reducing",
        inside_deepspeed=ENGINE,
        targets="*._backward_epilogue BF16_Optimizer backward_epilogue",
        harm=Harm.WRONG,
        symptom="In bfloat16 with `grad_accum_dtype` fp32 below ZeRO-2, the ranks do not average "
        "the last batch.",
        releases=">=0.18.3,<0.19",
    ),
    Fix(
        name="fp32-clip",
        function="training.no_zero.clip_down",
        inside_deepspeed=ENGINE,
        targets="*.clip_fp32_gradients clip_grad_norm_",
        harm=Harm.WRONG,
        symptom="In float32 without ZeRO, clipping enlarges small gradients and leaves large ones.",
        releases=">=0.13.2,<0.13.3",
    ),
    Fix(
        name="zero-loss",
        function="training.no_zero.accept_zero_norm",
        inside_deepspeed=_BF16,
        targets="get_global_norm_of_tensors",
        harm=Harm.STOPS,
        symptom="In bfloat16 with float32 sums, a loss of zero raises a bare `AssertionError`.",
        releases="<0.19.8",
    ),
    Fix(
        name="bf16-optimizer",
        function="training.no_zero.tell_wrappers_apart",
        inside_deepspeed=ENGINE,
        targets="DDP_BFLOAT16 BFLOAT16",
        harm=Harm.WRONG,
        symptom="In bfloat16 below ZeRO-2, `grad_accum_dtype` fp32 is ignored, and a checkpoint "
        "lacks the optimizer's state.",
        releases=">=0.17.6,<0.18.5",
    ),
    Fix(
        name="fp32-sums-no-zero",
        function="training.no_zero.accumulate_in_float32",
        inside_deepspeed=ENGINE,
        targets="*._configure_with_arguments *.get_data_types ZeroStageEnum zero_enabled "
        "zero_optimization_stage zero_allow_untested_optimizer",
        harm=Harm.STOPS,
        symptom="Without ZeRO, `grad_accum_dtype` fp32 is refused for float16, and from 0.18.5 for "
        "bfloat16.",
    ),
)

_SCALES = (
    Fix(
        name="fp16-no-zero",
        function="training.loss_scale.scale_without_zero",
        inside_deepspeed=ENGINE,
        targets="*.backward FP16_Optimizer FP16_UnfusedOptimizer scale_if_loss losses",
        harm=Harm.WRONG,
        symptom="In float16 without ZeRO, the gradients are divided by a loss scale that the loss "
        "was never multiplied by, so the model hardly learns.",
        releases=">=0.18.3",
    ),
    Fix(
        name="fp16-steps",
        function="training.loss_scale.step_unless_overflow",
        inside_deepspeed=_FUSED,
        targets="FP16_Optimizer.step use_grad_scaling overflow_checker has_overflow",
        harm=Harm.WRONG,
        symptom="In float16 without ZeRO, the config's Adam never steps.",
        releases=">=0.17.6,<0.18.2",
    ),
    Fix(
        name="bf16-no-scale",
        function="training.loss_scale.never_scale_bfloat16",
        inside_deepspeed=_UNFUSED,
        targets="*.step *.load_state_dict cur_scale dynamic_loss_scale fp16_groups",
        harm=Harm.WRONG,
        symptom="In bfloat16 without ZeRO, an optimizer other than the config's Adam gets "
        "gradients that are never cleared, and from 0.18.3 also 65,536 times too small.",
        releases=">=0.17.6,<0.18.6",
    ),
    Fix(
        name="scale-growth",
        function="training.loss_scale.grow_afterwards",
        inside_deepspeed=f"{_ZERO2} {_ZERO3} {_FUSED} {_UNFUSED}",
        targets="*.step *._update_scale",
        harm=Harm.WRONG,
        symptom="In float16, each step on which the loss scale grows gets half its gradient.",
    ),
    Fix(
        name="fixed-scale",
        function="training.loss_scale.lend_timers",
        inside_deepspeed=_FUSED,
        targets="FP16_Optimizer.__init__ timers ~NoopTimer",
        harm=Harm.STOPS,
        symptom="In float16 without ZeRO, a fixed `loss_scale` fails in the first step.",
        releases="<0.17.1",
    ),
    Fix(
        name="fp16-mask",
        function="training.no_zero.name_the_device",
        inside_deepspeed=_FUSED,
        targets="FP16_Optimizer._get_norm_mask_idx current_device",
        harm=Harm.STOPS,
        symptom="On the CPU, float16 without ZeRO fails in its first step.",
        releases=">=0.14.2,<0.14.3",
    ),
    Fix(
        name="zero1-overflow",
        function="training.loss_scale.share_overflow",
        inside_deepspeed=_ZERO2,
        targets="*.has_overflow partition_gradients",
        harm=Harm.WRONG,
        symptom="Under ZeRO-1 in float16, a rank does not learn of another's overflow.",
        releases=">=0.17.1,<0.18",
    ),
    Fix(
        name="whole-loss",
        function="training.loss_scale.divide_the_loss",
        inside_deepspeed=ENGINE,
        targets="*.backward *._backward_prologue_per_tensor scale_wrt_gas _running_engine_backward",
        harm=Harm.WRONG,
        symptom="Under accumulation, a term of the loss that does not come from the engine's "
        "outputs, such as a penalty, is not divided by the number of batches.",
        releases=">=0.18.3,<0.19.6",
    ),
)

_STEPS = (
    Fix(
        name="first-step",
        function="training.first_step.take_no_step",
        inside_deepspeed=f"{_FUSED} {_UNFUSED}",
        targets="*.initialize_optimizer_states",
        harm=Harm.WRONG,
        symptom="In float16 without ZeRO, and from 0.17.6 in bfloat16, `initialize()` takes a step "
        "on zero gradients. It decays the weights, and makes Adam's early steps too small.",
    ),
    Fix(
        name="zero-first-step",
        function="training.first_step.take_no_zero_step",
        inside_deepspeed=f"{_ZERO2} {_ZERO3} {_BF16}",
        targets="*.initialize_optimizer_states *._link_all_hp_params",
        harm=Harm.WRONG,
        symptom="Under ZeRO and in bfloat16, `initialize()` takes a step on zero gradients. It "
        "decays the weights, and makes Adam's early steps too small.",
        releases="<0.13.2",
    ),
    Fix(
        name="torch-adagrad",
        function="training.first_step.keep_adagrad",
        inside_deepspeed=f"{_ZERO2} {_ZERO3}",
        targets="*.initialize_optimizer_states Adagrad",
        harm=Harm.WRONG,
        symptom="Under ZeRO, `torch.optim.Adagrad` no longer follows its scheduler, and before "
        "0.20.2 loses the settings of its groups.",
    ),
    Fix(
        name="adagrad-state",
        function="training.first_step.renew_adagrad_state",
        inside_deepspeed=ENGINE,
        targets="*._configure_optimizer basic_optimizer",
        harm=Harm.STOPS,
        symptom="`torch.optim.Adagrad` fails on NVMe, in 16 bits without ZeRO, and when the engine "
        "moves the model to a GPU.",
    ),
    Fix(
        name="swap-counts",
        function="offload.disk.keep_counts_in_memory",
        inside_deepspeed="runtime.swap_tensor.optimizer_utils",
        targets="OptimizerSwapper._get_state_tensors",
        harm=Harm.STOPS,
        symptom="With state on NVMe, torch's optimizers fail: their step count is swapped as if it "
        "were as large as a moment.",
        releases="<0.16.9",
    ),
    Fix(
        name="untrained-groups",
        function="training.groups.hide_untrained",
        inside_deepspeed=ENGINE,
        targets="*._configure_optimizer *._do_optimizer_sanity_check ZERO_OPTIMIZATION BFLOAT16",
        harm=Harm.WRONG,
        symptom="An empty parameter group, as LoRA leaves, stops a scheduler or shifts its rates "
        "to the wrong groups. A group of frozen parameters stops ZeRO-1 and 2, and makes ZeRO-3 "
        "give each later group the settings of the one before.",
    ),
    Fix(
        name="idle-weights",
        function="training.idle.skip_idle",
        inside_deepspeed=ENGINE,
        targets=f"*._configure_optimizer *._take_model_step *.destroy {_MASTERS}",
        harm=Harm.WRONG,
        symptom="Weight decay and momentum move a parameter that got no gradient, which torch "
        "leaves alone. Before 0.19.2, in 16 bits without ZeRO, they move frozen ones too.",
    ),
)

_CHECKPOINTS = (
    Fix(
        name="stale-masters",
        function="training.changed.follow_weights",
        inside_deepspeed=ENGINE,
        targets=f"*._configure_optimizer *._take_model_step *.save_checkpoint {_MASTERS}",
        harm=Harm.WRONG,
        symptom="The next step overwrites weights that were loaded without the optimizer's state, "
        "or by the model's `load_state_dict()`, or changed in place.",
    ),
    Fix(
        name="weights-alone",
        function="training.resume.load_weights_alone",
        inside_deepspeed=ENGINE,
        targets="*.load_checkpoint *._load_checkpoint *._load_zero_checkpoint "
        "*.load_module_state_dict *._get_zero_param_shapes fetch_z3_params load_module_only",
        harm=Harm.WRONG,
        symptom="Before 0.19.9 under ZeRO-3, `load_module_only` loads no weights, and "
        "`load_optimizer_states=False` loads those of the latest tag in place of the one asked "
        "for. Later releases fail if the ranks or parameter groups have changed.",
    ),
    Fix(
        name="bf16-checkpoint",
        function="training.no_zero.save_bfloat16_state",
        inside_deepspeed=ENGINE,
        targets="*._save_checkpoint *.load_checkpoint *.bfloat16_enabled *.fp16_enabled",
        harm=Harm.WRONG,
        symptom="In bfloat16 without ZeRO, a checkpoint lacks the optimizer's state.",
        releases=">=0.17.6,<0.18.5",
    ),
    Fix(
        name="frozen-on-disk",
        function="offload.parameters.save_frozen",
        inside_deepspeed=ENGINE,
        targets="*._get_param_fragment_func *.load_module_state_dict FROZEN_PARAM_FRAGMENTS "
        "~final_location ~swap_out_and_release ~remove_partition_and_release_buffers",
        harm=Harm.WRONG,
        symptom="A checkpoint lacks the frozen parameters that are on NVMe.",
    ),
    Fix(
        name="saved-clipping",
        function="training.resume.keep_clipping",
        inside_deepspeed=ENGINE,
        targets="*.load_checkpoint ~clip_grad",
        harm=Harm.WRONG,
        symptom="After a load, the checkpoint's `gradient_clipping` replaces the config's.",
    ),
)

# idle-weights comes after stale-masters, so that a master is refreshed before it is sliced.
FIXES = (*_GRADIENTS, *_SCALES, *_CHECKPOINTS, *_STEPS)
