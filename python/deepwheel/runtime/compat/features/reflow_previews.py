"""Keeps the weights that Reflow computes during backward() out of the model until step().

Such a preview is a guess: that no other gradient follows, and that the settings and the master
weights stay as they are. Stock puts it into the model at once, and keeps it when the guess fails.
"""

from __future__ import annotations

import os
from typing import Any

from ..patching import Function, overridden, replace, wrap
from ..training.boundary import is_boundary

_USED = "_deepwheel_previewed_with"  # pairs of a group's index and its settings at the time


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Returns what a step reads of a group. A scheduler changes a tensor rate in place."""
    numbers = {key: float(group.get(key, 0)) for key in ("lr", "eps", "weight_decay")}
    flags = {"bias_correction": True, "maximize": False}
    flags = {key: group.get(key, default) for key, default in flags.items()}
    return {**numbers, **flags, "betas": tuple(map(float, group["betas"]))}


def discard(zero: Any) -> None:
    """Drops every preview. step() computes the weights that have none."""
    zero._bucketwise_drain_enq_executor()
    zero._bucketwise_wait_inflight_updates(discard_queued=True)
    for index, ranges in enumerate(zero._bucketwise_pending_ranges_by_group):
        ranges.clear()
        zero._bucketwise_pending_elems_by_group[index] = 0
    zero._staged_ready_ranges.clear()
    zero._bucketwise_group_target_step.clear()
    zero._reflow_boundary_grad_ids.clear()
    vars(zero).pop(_USED, None)


def _have_other_settings(zero: Any) -> bool:
    zero._bucketwise_drain_enq_executor()
    groups = zero.optimizer.param_groups
    return any(used != settings_of(groups[index]) for index, used in vars(zero).get(_USED, ()))


def _hold_back(kind: Any) -> None:
    # Stock has a way to stage previews, which it uses for checkpointed layers.
    @wrap(kind, "_bucketwise_enqueue_range")
    def _stage(
        original: Function, zero: Any, index: int, start: int, size: int, event: Any, *_: bool
    ) -> None:
        original(zero, index, start, size, event, stage_checkpoint=True)

    @wrap(kind, "_bucketwise_run_full_partition_updates")
    def _redo(original: Function, zero: Any, combined_scale: float, param_ids: Any = None) -> None:
        if param_ids is None:  # The step is certain by now, so each range may go out when ready.
            zero._staged_ready_ranges.clear()
            zero._pending_checkpoint_groups.clear()
        original(zero, combined_scale, param_ids)

    replace(kind, _restore_fp16_params_from_master=lambda zero, index: None)  # Nothing to undo.


def _discard_when_stale(kind: Any) -> None:
    @wrap(kind, "partition_grads")
    def _add(original: Function, zero: Any, params: list[Any], grads: list[Any]) -> Any:
        keys = [zero.get_param_id(each) for each in params]
        if not zero._reflow_boundary_grad_ids.isdisjoint(keys):
            discard(zero)
        if not is_boundary(zero):  # Otherwise stock measures the new sums.
            for key in keys:
                zero.norm_for_param_grads.pop(key, None)
        return original(zero, params, grads)

    @wrap(kind, "_bucketwise_flush_group")
    def _note(original: Function, zero: Any, index: int, *args: Any, **kwargs: Any) -> Any:
        number = zero.sub_group_to_group_id[index]
        used = settings_of(zero.optimizer.param_groups[number])
        vars(zero).setdefault(_USED, []).append((number, used))
        return original(zero, index, *args, **kwargs)

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if _have_other_settings(zero):
            discard(zero)
        try:
            # Away from a boundary, stock would skip the weights that have no preview.
            with overridden(zero, is_gradient_accumulation_boundary=lambda: True):
                return original(zero, *args, **kwargs)
        finally:
            vars(zero).pop(_USED, None)

    def first_discard(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        discard(zero)
        return original(zero, *args, **kwargs)

    for name in ("set_full_hp_param", "set_local_hp_param", "load_state_dict"):
        wrap(kind, name)(first_discard)


def publish_in_step(module: Any) -> None:
    """Changes the weights only in step(), and computes them again if their inputs have changed."""
    kind = module.ReflowOptimizer_Stage3

    @wrap(kind, "__init__")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        if os.environ.get("REFLOW_SINGLE_GRAD_BUFFER") == "1":
            raise ValueError(
                "REFLOW_SINGLE_GRAD_BUFFER=1 changes the weights before step() knows that it will "
                "be taken. Unset it."
            )
        original(*args, **kwargs)

    _hold_back(kind)
    _discard_when_stale(kind)
    replace(kind, finalize_gradient_accumulation_boundary=lambda zero: None)  # step() does it.
