"""Decides which engines get the two-pass update, and refuses settings that only it could honour."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from ...native import memory
from ..hook import is_release
from ..optimizers.precision import has_blocks
from ..optimizers.steps import UPDATE
from ..patching import Function, overridden, wrap

_PLAN = "_deepwheel_plan"  # on the basic optimizer, which ZeRO gets before it allocates anything
_PREFETCHED = 1 << 24  # weights


class Plan(NamedTuple):
    locks_memory: bool  # whether the buffers that a GPU copies to and from are locked


def plan_of(zero: Any) -> Plan | None:
    plan: Plan | None = vars(zero.optimizer).get(_PLAN)
    return plan


def _obstacle(engine: Any, optimizer: Any) -> str | None:
    """Names what keeps an engine whose optimizer is offloaded on DeepSpeed's own update."""
    zero = engine._config.zero_config
    offload, stage = zero.offload_optimizer, zero.stage
    scales_itself = hasattr(engine, "torch_autocast_enabled") and (
        engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16
    )
    found = {
        # A subclass's step() may read the gradients, which the update leaves unscaled.
        f"{type(optimizer).__name__} under offload": UPDATE not in vars(type(optimizer)),
        "zenflow": getattr(zero, "zenflow", None) is not None,
        "reflow": getattr(zero, "reflow", None) is not None,
        "super_offload": getattr(offload, "super_offload", False),
        "an offload_optimizer ratio below 1": stage == 3 and getattr(offload, "ratio", 1) < 1,
        "mics_shard_size": getattr(zero, "mics_shard_size", 0) > 0,
        "torch_autocast in float16 under offload": scales_itself,
        "nvme before DeepSpeed 0.13": _is_on_disk(engine) and is_release("<0.13"),
    }
    return next(filter(found.__getitem__, found), None)


def _is_on_disk(engine: Any) -> bool:
    zero = engine._config.zero_config
    return bool(zero.stage == 3 and zero.offload_optimizer.device == "nvme")


def _given(engine: Any, section: str) -> dict[str, Any]:
    """Returns a part of zero_optimization as the user wrote it."""
    return engine._config._param_dict["zero_optimization"].get(section) or {}


def _leaner_settings(engine: Any) -> dict[str, object]:
    """Returns defaults under which weights that were sent to disk do not also stay in memory."""
    params = engine._config.zero_config.offload_param
    if not params or params.device != "nvme" or "max_in_cpu" in _given(engine, "offload_param"):
        return {}
    on_disk = copy.deepcopy(params)
    vars(on_disk)["max_in_cpu"] = 0
    given = engine._config._param_dict["zero_optimization"]
    lean = {"max_reuse_distance": 0, "prefetch_bucket_size": _PREFETCHED}
    unset = {k: v for k, v in lean.items() if k not in given and f"stage3_{k}" not in given}
    return {"offload_param": on_disk, **unset}


def _refuse_blocks(obstacle: str) -> ValueError:
    return ValueError(f"state_bits=8 does not work with {obstacle}. Leave one of them out.")


def choose(module: Any) -> None:
    """Gives the optimizer a plan before ZeRO wraps it, if the update fits."""

    @wrap(module.DeepSpeedEngine, "_configure_zero_optimizer")
    def _(original: Function, engine: Any, optimizer: Any) -> Any:
        zero = engine._config.zero_config
        if has_blocks(optimizer) and zero.elastic_checkpoint:
            raise _refuse_blocks("elastic_checkpoint")
        if optimizer is None or not engine.zero_use_cpu_optimizer():
            return original(engine, optimizer)
        vars(optimizer).pop(_PLAN, None)
        if obstacle := _obstacle(engine, optimizer):
            if has_blocks(optimizer):
                raise _refuse_blocks(obstacle)
            return original(engine, optimizer)

        has_gpu = engine.device.type == "cuda"
        wants_locks = _given(engine, "offload_optimizer").get("pin_memory", True)
        setattr(optimizer, _PLAN, Plan(locks_memory=has_gpu and wants_locks))
        with ExitStack() as changes:
            # Stock would pin the masters too, which no GPU reads.
            changes.enter_context(overridden(zero.offload_optimizer, pin_memory=False))
            if _is_on_disk(engine):
                changes.enter_context(overridden(zero, **_leaner_settings(engine)))
            wrapper = original(engine, optimizer)
        memory.give_back()  # The model's first tensors have been copied and freed.
        return wrapper
