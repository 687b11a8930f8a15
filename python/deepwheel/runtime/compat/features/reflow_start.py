"""Lets Reflow start on any machine and with the user's optimizer, or says why it cannot."""

from __future__ import annotations

import os
from typing import Any

import torch

from ..optimizers.maximize import sign, take_maximize
from ..patching import Function, overridden, wrap

# The settings that choose cores. Each needs the affinity of single threads.
_PLACEMENT = (
    *("enable_cpu_affinity", "pin_main_thread", "main_thread_cores", "main_thread_core_type"),
    *("worker_core_type", "bucketwise_worker_affinity", "bucketwise_cores_per_worker"),
    *("state_update_cores", "state_update_backward_cores"),
)


class _AlreadyDone:
    """A stream or an event of a device that finishes each operation before the next."""

    def _nothing(self, *arguments: object) -> None:
        pass

    record = synchronize = wait_event = wait_stream = _nothing

    def query(self) -> bool:
        return True


class _WithStreams:
    """An accelerator that has no streams or events, with stand-ins for them."""

    Event = _AlreadyDone
    _stream = _AlreadyDone()

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def current_stream(self) -> _AlreadyDone:
        return self._stream

    default_stream = current_stream


def _fitted(config: Any, *, has_gpu: bool) -> Any:
    """Returns Reflow's settings with this machine's defaults."""
    given = config.model_fields_set
    can_pin = hasattr(os, "sched_setaffinity")
    # Without a GPU the main thread runs the model, for which it needs all the cores.
    defaults = {
        **{name: type(config).model_fields[name].default for name in _PLACEMENT},
        "pin_main_thread": can_pin and has_gpu,
    }
    for name in () if can_pin else _PLACEMENT:
        if name in given and getattr(config, name) != defaults[name]:
            raise ValueError(
                f"zero_optimization.reflow.{name} places threads on cores, which Reflow can do "
                "only on Linux. Remove it. num_threads limits the update's threads on any system."
            )
    return config.model_copy(update={key: defaults[key] for key in defaults.keys() - given})


def run_anywhere(module: Any) -> None:
    """Runs Reflow without streams and events, and without the affinity of single threads."""
    if hasattr(module, "ThroughputTimer"):  # Under Reflow it waits for the current stream.

        @wrap(module.ThroughputTimer, "_synchronize")
        def _wait(original: Function, timer: Any) -> None:
            if not module.get_accelerator().is_synchronized_device():
                original(timer)

        return

    @wrap(module, "get_accelerator")
    def _accelerator(original: Function) -> Any:
        accelerator = original()
        return _WithStreams(accelerator) if accelerator.Event is None else accelerator

    @wrap(module.ReflowOptimizer_Stage3, "__init__")
    def _start(original: Function, *args: Any, reflow_config: Any, **kwargs: Any) -> None:
        has_gpu = module.get_accelerator().device_name() != "cpu"
        original(*args, reflow_config=_fitted(reflow_config, has_gpu=has_gpu), **kwargs)


def _check(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        sign(group)
        if group.get("amsgrad"):
            raise ValueError("Reflow has no amsgrad. Turn it off, or remove the reflow block.")
        if group.get("decoupled_weight_decay") and type(optimizer) is torch.optim.Adam:
            raise ValueError(
                "Reflow takes torch.optim.Adam for L2 decay. For decoupled_weight_decay, use "
                "torch.optim.AdamW."
            )


def _share_groups(given: Any, twin: Any) -> None:
    """Gives both optimizers the same dict for each group, which a load then fills in place."""
    for group, own in zip(given.param_groups, twin.param_groups):
        group.update({**own, **group})
    twin.param_groups = given.param_groups
    before: list[dict[str, Any]] = []

    def note(optimizer: Any, saved: object) -> None:
        before[:] = optimizer.param_groups

    def refill(optimizer: Any) -> None:
        for group, loaded in zip(before, optimizer.param_groups):
            group.clear()
            group.update(loaded)
        optimizer.param_groups[:] = before

    twin.register_load_state_dict_pre_hook(note)
    twin.register_load_state_dict_post_hook(refill)


def _match_plain_lion(module: Any) -> None:
    take_maximize(module)

    @wrap(module.ReflowCPULion, "_ensure_param_state")
    def _(original: Function, optimizer: Any, master: Any) -> Any:
        is_new = "exp_avg" not in optimizer.state[master]
        state = original(optimizer, master)
        if is_new:  # Lion never uses it, but the tools for universal checkpoints need it.
            state["exp_avg_sq"] = torch.zeros_like(state["exp_avg"])
        return state


def keep_settings(module: Any) -> None:
    """Makes Reflow's optimizer share the user's groups, and refuses what it would ignore."""
    if hasattr(module, "ReflowCPULion"):
        _match_plain_lion(module)
        return

    @wrap(module, "maybe_remap_client_optimizer")
    def _(original: Function, engine: Any, given: Any) -> Any:
        _check(given)
        with overridden(engine, client_lr_scheduler=None):  # Stock refuses one that has `given`.
            twin = original(engine, given)
        if twin is not given:
            _share_groups(given, twin)
        # Reflow never calls step(), for which torch's schedulers would warn.
        given._opt_called = twin._opt_called = True
        return twin
