"""Runs ZenFlow as a rule for the optimizer of ordinary ZeRO offload.

Stock has a second ZeRO for it, which stores matrices transposed and updates the model behind the
master weights' back. The rest of DeepSpeed knows of neither.
"""

from __future__ import annotations

import contextlib
import math
from types import MethodType
from typing import Any

import torch

from ..patching import Function, replace, wrap
from ..training.idle import SAT_OUT
from ..training.pieces import pieces_by_master
from .delayed import DelayedUpdates, WorkerError
from .selective import Schedule, SelectiveSteps
from .worker import Worker

STATE_KEY = "zenflow"  # in the optimizer's state_dict; a stock checkpoint lacks it


def is_in_config(config: Any) -> bool:
    """Whether the config that a checkpoint holds asks for ZenFlow."""
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    return isinstance(zero, dict) and zero.get("zenflow") is not None


def _check_engine(engine: Any) -> None:
    zero = engine._config.zero_config
    offload = zero.offload_optimizer
    if not zero.stage or not engine.zero_use_cpu_optimizer():
        raise ValueError(
            "zenflow needs an offloaded optimizer. In zero_optimization, set a stage from 1 to 3 "
            'and "offload_optimizer": {"device": "cpu"}.'
        )
    unfit = {
        "an offload_optimizer ratio below 1": offload.ratio != 1,
        "super_offload": getattr(offload, "super_offload", False),
        "elastic_checkpoint, which has no place for its state": zero.elastic_checkpoint,
    }
    for setting, is_set in unfit.items():
        if is_set:
            raise ValueError(f"zenflow cannot run with {setting}. Remove that setting, or zenflow.")
    if zero.zenflow.overlap_step and offload.device == "nvme":
        raise ValueError(
            "zenflow's overlap_step needs the optimizer's state in memory between steps, but "
            'offload_optimizer\'s device is "nvme". Set it to "cpu", or remove overlap_step.'
        )


def _schedule(engine: Any) -> Schedule:
    config = engine._config.zero_config.zenflow
    select = config.select_interval
    if (config.select_strategy == "auto") != (select == "auto"):
        raise ValueError(
            'In zenflow, select_strategy and select_interval must both be "auto", or else be '
            '"step" or "epoch" and a number.'
        )
    select = 1 if select == "auto" else select
    update = 0 if config.update_interval == "auto" else config.update_interval
    if config.select_strategy != "step":
        batches = len(engine.training_dataloader or ())
        select *= config.steps_per_epoch or -(-batches // engine.gradient_accumulation_steps())
    if config.update_interval != "auto" and update < 1:
        raise ValueError(f"zenflow's update_interval must be at least 1, not {update}.")
    if select and select < max(update, 1):
        raise ValueError(
            f"zenflow's select_interval, {select} steps, must be at least its update_interval."
        )
    if config.full_warm_up_rounds < 0:
        raise ValueError("zenflow's full_warm_up_rounds must not be negative.")
    return Schedule(
        config.topk_ratio, config.full_warm_up_rounds, select, update, config.auto_ratio
    )


def _worker(config: Any) -> Worker | None:
    if not config.overlap_step:
        return None
    threads = torch.get_num_threads()
    share = getattr(config, "pt_reserved_cores_perc", 0.5)  # 0.17.5 lacks the setting.
    return Worker(max(1, threads - math.ceil(share * threads)))


def _link_moments(zero: Any) -> None:
    """Renews the views through which the `safe_*` functions read moments on stages 1 and 2."""
    if hasattr(zero, "_hp_optimizer_states_linked"):
        zero._hp_optimizer_states_linked = False
        zero._lazy_init_hp_params_optimizer_state()


def _follow_engine(engine: Any, delayed: DelayedUpdates) -> None:
    """Starts the worker after each step, and keeps it out of the way of loads and of the end."""
    optimizer = engine.optimizer.optimizer

    @wrap(engine, "_take_model_step")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        before = dict(optimizer.param_groups[0].get(SAT_OUT, {}))
        result = original(*args, **kwargs)
        after = optimizer.param_groups[0].get(SAT_OUT, {})
        idle = {name for name, count in after.items() if count != before.get(name)}
        names = engine.param_names.items() if idle else ()
        delayed.start({id(each) for each, name in names if name in idle})
        return result

    @wrap(engine, "load_checkpoint")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(WorkerError):  # A load is the remedy.
            delayed.collect()
        resets = delayed.resets
        path, client_state = original(*args, **kwargs)
        if path is not None and delayed.resets == resets:
            delayed.reset([])  # The update in flight was for other weights.
        return path, client_state

    @wrap(engine.optimizer, "destroy")
    def _(original: Function) -> None:
        if delayed.worker is not None:
            delayed.worker.close()
        original()


def _attach(engine: Any, schedule: Schedule) -> None:
    zero, optimizer = engine.optimizer, engine.optimizer.optimizer
    if any(group.get("use_muon") for group in optimizer.param_groups):
        raise ValueError("zenflow steps single columns, which Muon cannot. Use AdamW with it.")
    pieces, worker = pieces_by_master(zero), _worker(engine._config.zero_config.zenflow)
    delayed = DelayedUpdates(optimizer, pieces, worker, lambda: _link_moments(zero))
    steps = SelectiveSteps(optimizer, pieces, schedule, delayed)
    _follow_engine(engine, delayed)
    optimizer.step = MethodType(lambda self: steps.step(), optimizer)  # Schedulers want a method.
    zero._grad_scale_for_cpu_adam = lambda *arguments: None  # That shortcut goes around step().

    @wrap(zero, "step")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        steps.begin_step()
        result = original(*args, **kwargs)
        steps.finish_step()
        return result

    @wrap(optimizer, "state_dict")
    def _(original: Function) -> Any:
        delayed.collect()
        return {**original(), STATE_KEY: steps.state_dict()}

    @wrap(optimizer, "load_state_dict")
    def _(original: Function, saved: dict[str, Any]) -> None:
        original(saved)
        steps.load_state_dict(saved.get(STATE_KEY))


@torch.no_grad()
def _transpose_moments(zero: Any) -> None:
    for master, pieces in pieces_by_master(zero).items():
        for moment in zero.optimizer.state[master].values():
            for piece in pieces if getattr(moment, "ndim", 0) else ():
                if len(piece.shape) == 2 and (piece.length or piece.is_split):
                    stored = piece.gathered(moment).view(piece.shape[::-1])
                    piece.of(moment).copy_(piece.within(stored.t()))


def _convert_stock_checkpoints(engine: Any) -> None:
    """Makes stages 1 and 2 load a checkpoint of stock's ZenFlow, whose matrices are transposed.

    Its master weights also lack the selected columns' steps, so the model's weights replace them.
    """
    zero, was_zenflow = engine.optimizer, False

    @wrap(engine, "_load_checkpoint")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        nonlocal was_zenflow
        path, rest = original(*args, **kwargs)
        was_zenflow = path is not None and is_in_config(rest.get("ds_config"))
        return path, rest

    @wrap(zero, "load_state_dict")
    def _(original: Function, state_dict_list: Any, *args: Any, **kwargs: Any) -> None:
        original(state_dict_list, *args, **kwargs)
        states = [each["base_optimizer_state"] for each in state_dict_list or () if each]
        if was_zenflow and states and STATE_KEY not in states[0]:
            zero._restore_from_bit16_weights()
            if kwargs.get("load_optimizer_states", True):
                _transpose_moments(zero)


def run_on_plain_offload(module: Any) -> None:
    """Hides the zenflow block from DeepSpeed, and applies it to the optimizer that results."""
    replace(module.DeepSpeedEngine, zenflow_config=lambda engine: None)

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        if engine._config.zero_config.zenflow is None:
            original(engine, *args, **kwargs)
            return
        _check_engine(engine)
        schedule = _schedule(engine)
        original(engine, *args, **kwargs)
        _attach(engine, schedule)
        if not engine.zero_optimization_partition_weights():
            _convert_stock_checkpoints(engine)
