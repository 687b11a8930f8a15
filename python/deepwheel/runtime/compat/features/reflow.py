"""Gives Reflow's step the corrections that plain ZeRO-3 has.

Those reach plain ZeRO through its optimizer's step(), which Reflow never calls.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...native.optimizers.runs import Run
from ..optimizers.maximize import sign
from ..patching import Function, replace, wrap
from ..training.buckets import require_same_gradients, watch_for_second_gradients
from ..training.changed import Changes
from ..training.idle import SAT_OUT, Watch
from ..training.loss_scale import grow_afterwards
from ..training.masters import Master
from ..training.pieces import pieces_by_master
from . import reflow_previews
from .reflow_previews import settings_of


class _Plan:
    """Knows which parts of an engine's masters take a step, and with which count."""

    def __init__(self, engine: Any) -> None:
        zero = engine.optimizer
        self._masters = [
            Master(tensor, [each for each in pieces if each.length], is_flat=True)
            for tensor, pieces in pieces_by_master(zero).items()
        ]
        self._sizes = list(zero.fp16_partitioned_groups_flat_numel)
        self._params = [each for group in zero.fp16_groups for each in group]
        self._watch = Watch(engine, self._masters, self._params)
        self._changes = Changes(zero, self._masters, zero.fp16_groups)
        self._idle: set[int] = set()  # A preview during backward() has a gradient.
        # By sub-group, for the thread that stores the state after step() has returned.
        self.to_store: dict[int, tuple[list[Run], dict[str, Any]]] = {}

    def runs(self, zero: Any, index: int) -> list[Run]:
        sat_out = zero.optimizer.param_groups[0].get(SAT_OUT, {})
        size, master = self._sizes[index], self._masters[index]
        if not (master.pieces and (sat_out or self._idle)):
            return [Run(slice(0, size), 0)]
        return self._watch.runs(master, size, self._idle, sat_out)

    def follow_weights(self, engine: Any) -> None:
        """Updates the masters of weights that were changed. All ranks must call it."""
        if self._changes.look(engine):
            reflow_previews.discard(engine.optimizer)
            engine.optimizer._wait_for_pending_state_updates()
            self._changes.refresh_all(engine.optimizer)

    @contextmanager
    def stepping(self, engine: Any) -> Iterator[None]:
        zero = engine.optimizer
        given = zero._reflow_modified_gradient_ids  # as by safe_set_local_grad()
        self._idle = self._watch.take_idle(engine) - {
            id(each) for each in self._params if zero.get_param_id(each) in given
        }
        # Stock passes over a parameter that was frozen later, but still reads its buffers.
        frozen = [each.requires_grad_() for each in self._params if not each.requires_grad]
        try:
            yield
            if self._idle and not zero.overflow:
                group = zero.optimizer.param_groups[0]
                names = Counter(sorted(self._watch.names[key] for key in self._idle))
                group[SAT_OUT] = dict(Counter(group.get(SAT_OUT)) + names)
        finally:
            self._idle = set()
            for each in frozen:
                each.requires_grad_(False)


def _parts(zero: Any, item: dict[str, Any]) -> list[dict[str, Any]]:
    """Splits a request for new weights into one for each step count."""
    index = item["sub_group_id"]
    ranges: dict[int | None, list[tuple[int, int]]] = {}
    for run, (first, size) in itertools.product(
        zero._deepwheel_reflow.runs(zero, index), item["ranges"]
    ):
        if (start := max(first, run.where.start)) < (end := min(first + size, run.where.stop)):
            ranges.setdefault(run.behind, []).append((start, end - start))
    # Lion's op has no `maximize`, so the sign goes into the scale.
    common = {**item, "combined_scale": sign(item) * item["combined_scale"], "maximize": False}
    as_they_are = {"lr": 0.0, "eps": 1.0}  # The output is then the master, rounded.
    return [
        {**common, "ranges": own}
        | (as_they_are if behind is None else {"target_step": item["target_step"] - behind})
        for behind, own in ranges.items()
    ]


def _store(optimizer: Any, step: int, settings: Any, tensors: list[Any], scale: float) -> None:
    first = (optimizer.opt_id, step, settings["lr"], *settings["betas"])
    decay, scale = settings["weight_decay"], sign(settings) * scale
    if hasattr(optimizer, "ds_opt_lion"):
        optimizer.ds_opt_lion.reflow_lion_update_state_halfgrad(*first, decay, *tensors[:3], scale)
    else:
        rest = (settings["eps"], decay, settings["bias_correction"], *tensors, scale)
        optimizer.ds_opt_adam.reflow_adam_update_state_halfgrad(*first, *rest)


def _step_by_runs(module: Any) -> None:
    kind = module.ReflowOptimizer_Stage3

    @wrap(kind, "_bucketwise_chunk_update_worker")
    def _weights(original: Function, zero: Any, item: dict[str, Any], defer: bool = False) -> Any:
        # The copies share a stream, so the last one's event stands for all.
        *_, last = (original(zero, part, defer) for part in _parts(zero, item))
        is_staged = isinstance(last, module._StagedReady)
        return last._replace(ranges=item["ranges"]) if is_staged else last

    @wrap(kind, "_can_batch_ready")
    def _batch(original: Function, zero: Any, item: dict[str, Any]) -> bool:
        return original(zero, item) and len(_parts(zero, item)) == 1

    @wrap(kind, "_submit_state_updates")
    def _submit(original: Function, zero: Any, indexes: Any, scale: float) -> None:
        plan, indexes = zero._deepwheel_reflow, list(indexes)
        for index in indexes:
            group = zero.optimizer.param_groups[zero.sub_group_to_group_id[index]]
            plan.to_store[index] = plan.runs(zero, index), settings_of(group)
        original(zero, indexes, scale)

    def state(zero: Any, index: int, group: int, _: object, grad: Any, scale: float) -> None:
        runs, settings = zero._deepwheel_reflow.to_store.pop(index)
        master, most = zero.fp32_partitioned_groups_flat[index], module._STATE_COMMIT_SLICE_ELEMS
        own = zero.optimizer._ensure_param_state(master)
        moments = [own[key] for key in ("exp_avg", "exp_avg_sq") if key in own]
        for run in (each for each in runs if each.behind is not None):
            for start in range(run.where.start, run.where.stop, most):
                # The cores for this work change when backward() starts.
                zero._pin_current_thread(zero._state_commit_cpu_affinity_mask())
                where = slice(start, min(start + most, run.where.stop))
                tensors = [each[where] for each in (master.detach(), grad, *moments)]
                _store(zero.optimizer, int(own["step"]) - run.behind, settings, tensors, scale)

    replace(kind, _commit_subgroup_state=state)


def _fix_optimizer(module: Any) -> None:
    kind = module.ReflowOptimizer_Stage3
    _step_by_runs(module)
    grow_afterwards(module)

    @wrap(kind, "__init__")
    def _start(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        original(zero, *args, **kwargs)
        watch_for_second_gradients(zero)
        if module.dist.get_world_size(group=zero.dp_process_group) > 1:
            zero._deepwheel_counts = Counter()  # `ranks-differ` fills it.

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if (counts := vars(zero).get("_deepwheel_counts")) is not None:
            zero._deepwheel_counts = Counter()
            require_same_gradients(zero, counts)
        return original(zero, *args, **kwargs)


def _fix_engine(kind: Any) -> None:
    def plan_of(engine: Any) -> _Plan | None:
        return getattr(engine.optimizer, "_deepwheel_reflow", None)

    @wrap(kind, "_configure_optimizer")
    def _configure(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if hasattr(engine.optimizer, "_reflow_config"):
            engine.optimizer._deepwheel_reflow = _Plan(engine)

    @wrap(kind, "_take_model_step")
    def _step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if (plan := plan_of(engine)) is None:
            return original(engine, *args, **kwargs)
        plan.follow_weights(engine)
        with plan.stepping(engine):
            return original(engine, *args, **kwargs)

    @wrap(kind, "save_checkpoint")
    def _save(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if plan := plan_of(engine):
            plan.follow_weights(engine)
        return original(engine, *args, **kwargs)

    @wrap(kind, "destroy")
    def _destroy(original: Function, engine: Any) -> None:
        zero = vars(engine).get("optimizer")
        original(engine)
        if zero is not None:
            vars(zero).pop("_deepwheel_reflow", None)


def step_as_plain_offload(module: Any) -> None:
    """Skips idle parameters, follows changed weights, and raises the loss scale after the step."""
    if hasattr(module, "ReflowOptimizer_Stage3"):
        _fix_optimizer(module)
    else:
        _fix_engine(module.DeepSpeedEngine)
