"""The fixes to Reflow, the offloaded update that overlaps backward()."""

from .fix import ENGINE, Fix, Harm

_STAGE3 = "runtime.reflow.reflow_stage3"
_RELEASES = ">=0.20.2"

FIXES = (
    Fix(
        name="reflow-anywhere",
        function="features.reflow_start.run_anywhere",
        inside_deepspeed=f"{_STAGE3} utils.timer",
        targets="ReflowOptimizer_Stage3.__init__ ThroughputTimer._synchronize reflow_config "
        "get_accelerator pin_main_thread",
        harm=Harm.STOPS,
        symptom="[Reflow](reflow.md) fails in its first batch without a GPU, and in "
        "`initialize()` on Windows.",
        releases=_RELEASES,
    ),
    Fix(
        name="reflow-optimizer",
        function="features.reflow_start.keep_settings",
        inside_deepspeed="runtime.reflow.engine runtime.reflow.reflow_cpu_lion",
        targets="maybe_remap_client_optimizer client_lr_scheduler ReflowCPULion.__init__ "
        "ReflowCPULion._ensure_param_state",
        harm=Harm.WRONG,
        symptom="Reflow steps a copy of your optimizer, which a scheduler that you step yourself "
        "never reaches. It ignores `amsgrad` and `decoupled_weight_decay`. `ds_to_universal` "
        "fails on a checkpoint of its Lion.",
        releases=_RELEASES,
    ),
    Fix(
        name="reflow-previews",
        function="features.reflow_previews.publish_in_step",
        inside_deepspeed=_STAGE3,
        targets="*.partition_grads *.step *.load_state_dict *._bucketwise_enqueue_range "
        "*._bucketwise_flush_group *._bucketwise_run_full_partition_updates "
        "*._bucketwise_drain_enq_executor *._bucketwise_wait_inflight_updates "
        "*._restore_fp16_params_from_master *.finalize_gradient_accumulation_boundary "
        "stage_checkpoint discard_queued _staged_ready_ranges _pending_checkpoint_groups "
        "_bucketwise_pending_ranges_by_group _bucketwise_pending_elems_by_group "
        "_bucketwise_group_target_step _reflow_boundary_grad_ids norm_for_param_grads "
        "~set_full_hp_param ~set_local_hp_param",
        harm=Harm.WRONG,
        symptom="Reflow changes the weights during `backward()`, so a second batch or loss before "
        "the step sees them half updated. A rate that is set after `backward()` reaches only the "
        "master weights. A boundary that is set then raises an error.",
        releases=_RELEASES,
    ),
    Fix(
        name="reflow-step",
        function="features.reflow.step_as_plain_offload",
        inside_deepspeed=f"{ENGINE} {_STAGE3}",
        targets="*._configure_optimizer *._take_model_step *.save_checkpoint *.destroy "
        "*._bucketwise_chunk_update_worker *._can_batch_ready *._submit_state_updates "
        "*._commit_subgroup_state *._pin_current_thread *._state_commit_cpu_affinity_mask "
        "*._wait_for_pending_state_updates _StagedReady _STATE_COMMIT_SLICE_ELEMS _reflow_config "
        "_reflow_modified_gradient_ids _ensure_param_state target_step",
        harm=Harm.WRONG,
        symptom="Reflow has the faults of `idle-weights`, `stale-masters`, `scale-growth`, "
        "`second-gradient` and `ranks-differ` in its own code. Its Lion ignores `maximize`.",
        releases=_RELEASES,
    ),
)
