"""Leaves a parameter that got no gradient out of the step, as torch does.

DeepSpeed gives it a gradient of zeros, so weight decay and momentum move it, and its moments decay.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ...native.optimizers.runs import Run
from ...ops.whole_step import RUNS
from ..optimizers.precision import has_blocks
from ..optimizers.steps import UPDATE
from ..patching import Function, overridden, wrap
from . import masters
from .masters import Master
from .pieces import Piece

# In the optimizer's first group, so that checkpoints hold it: by name, the steps that a parameter
# has sat out. A flat master has one step count, and each parameter's own is less by this much.
SAT_OUT = "deepwheel_sat_out"


def _is_elementwise(value: object, master: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == master.shape and value.is_floating_point()


@contextmanager
def _putting_back(optimizer: Any, master: Tensor, runs: list[Run]) -> Iterator[None]:
    """Lets the whole master be stepped, and then undoes that where it is idle.

    This is for the step that creates the state, and for state that cannot be sliced.
    """

    def tensors() -> dict[str, Tensor]:
        state = optimizer.state.get(master, {}).items()
        return {"": master.detach(), **{k: v for k, v in state if _is_elementwise(v, master)}}

    idle = [run.where for run in runs if run.behind is None]
    before = {key: [each[where].clone() for where in idle] for key, each in tensors().items()}
    yield
    for key, each in tensors().items():
        for index, where in enumerate(idle):
            each[where] = before[key][index] if key in before else 0


@contextmanager
def _in_slices(optimizer: Any, group: Any, master: Any, runs: list[Run]) -> Iterator[None]:
    """Puts views of the active runs in the master's place, each with its own step count."""
    state, params, views = optimizer.state[master], group["params"], {}
    for run in (each for each in runs if each.behind is not None):
        view = master.detach()[run.where].requires_grad_()
        view.grad = master.grad[run.where]
        views[view] = run.where
        optimizer.state[view] = {
            key: value - run.behind if key == "step" else value[run.where]
            for key, value in state.items()
        }
    group["params"] = [*(each for each in params if each is not master), *views]
    try:
        yield
        for view, where in views.items():
            for key in state.keys() - {"step"}:
                state[key][where] = optimizer.state[view][key]  # No copy if it was done in place.
        if "step" in state:
            state["step"] += 1
    finally:
        group["params"] = params
        for view in views:
            del optimizer.state[view]


@contextmanager
def _without_gradient(master: Tensor) -> Iterator[None]:
    grad, master.grad = master.grad, None
    try:
        yield
    finally:
        master.grad = grad


class _Step:
    """One step of an engine, in which some parameters are idle or have been before."""

    def __init__(self, watch: Watch, idle: set[int], sat_out: dict[str, int]) -> None:
        self._watch, self.idle, self._sat_out = watch, idle, sat_out
        self.is_taken = False

    def _runs(self, master: Master) -> list[Run]:
        assert master.tensor.grad is not None  # It has the size, even if the master is on disk.
        return self._watch.runs(master, master.tensor.grad.numel(), self.idle, self._sat_out)

    def _checked_runs(self, master: Master) -> list[Run]:
        """A gradient that did not come from autograd, as from safe_set_full_grad(), counts too."""
        grad, runs = master.tensor.grad, self._runs(master)
        assert grad is not None
        if not master.is_flat:
            return [] if runs[0].behind is None and grad.any() else runs
        if not any(grad[run.where].any() for run in runs if run.behind is None):
            return runs
        given = (each for each in master.pieces if each.of(grad).any())
        self.idle -= {id(each.parameter) for each in given}
        return self._runs(master)

    def take(self, optimizer: Any, step: Function, *args: Any, **kwargs: Any) -> Any:
        self.is_taken = True
        takes_runs = has_blocks(optimizer) or UPDATE in vars(optimizer)
        given: dict[int, list[Run]] = {}
        with ExitStack() as changes:
            changes.enter_context(overridden(optimizer, **{RUNS: given}))
            for group in optimizer.param_groups:
                for tensor in [each for each in group["params"] if each.grad is not None]:
                    master = self._watch.masters.get(id(tensor))
                    runs = self._checked_runs(master) if master and master.pieces else []
                    if master is None or all(run.behind == 0 for run in runs):
                        continue
                    state = optimizer.state.get(tensor, {})
                    rest = [value for key, value in state.items() if key != "step"]
                    if not master.is_flat:
                        changes.enter_context(_without_gradient(tensor))
                    elif takes_runs:
                        given[id(tensor)] = runs
                    elif rest and all(_is_elementwise(value, tensor) for value in rest):
                        changes.enter_context(_in_slices(optimizer, group, tensor, runs))
                    else:
                        changes.enter_context(_putting_back(optimizer, tensor, runs))
            return step(*args, **kwargs)


class Watch:
    """Notes which of an engine's parameters get a gradient."""

    def __init__(self, engine: Any, found: list[Master], params: list[Any]) -> None:
        self.masters = {id(each.tensor): each for each in found}
        self.names = {id(each): engine.param_names.get(each, "") for each in params}
        self._params = params
        self._used: set[int] = set()
        used = self._used  # The model's hooks must not keep the masters alive.
        hooks = {
            id(each): each.register_post_accumulate_grad_hook(lambda param: used.add(id(param)))
            for each in params
            if each.requires_grad
        }
        self._hooked = set(hooks)
        weakref.finalize(self, lambda: [each.remove() for each in hooks.values()])

    def runs(self, master: Master, size: int, idle: set[int], sat_out: dict[str, int]) -> list[Run]:
        """Splits a master wherever the number of steps that its parameters have sat out changes."""

        def behind(piece: Piece) -> int | None:
            key = id(piece.parameter)
            return None if key in idle else sat_out.get(self.names[key], 0)

        firsts = [
            (next(each).offset, key) for key, each in itertools.groupby(master.pieces, behind)
        ]
        edges = [0, *(start for start, _ in firsts[1:]), size]
        return [
            Run(slice(start, end), key) for start, end, (_, key) in zip(edges, edges[1:], firsts)
        ]

    def take_idle(self, engine: Any) -> set[int]:
        """Returns the ids of the parameters that no rank has used since the last call."""
        flags = [
            id(each) in self._used if id(each) in self._hooked else each.requires_grad
            for each in self._params
        ]
        self._used.clear()
        used = masters.on_any_rank(engine, flags)
        return {id(each) for each, is_used in zip(self._params, used) if not is_used}

    @contextmanager
    def stepping(self, engine: Any) -> Iterator[None]:
        optimizers = masters.optimizers_of(engine)
        first_group = optimizers[0].param_groups[0]
        idle, sat_out = self.take_idle(engine), dict(first_group.get(SAT_OUT, {}))
        if not idle and not sat_out:
            yield
            return
        step = _Step(self, idle, sat_out)
        # These two hand the optimizer whole tensors through other arguments.
        shortcuts = {"fused_lamb_legacy": False, "_can_copy_back_from_cpu_adam": lambda _: False}
        with ExitStack() as changes:
            changes.enter_context(overridden(engine.optimizer, **shortcuts))
            for each in optimizers:
                ours = functools.partial(step.take, each, each.step)
                changes.enter_context(overridden(each, step=ours))
            yield
        if step.is_taken and step.idle and next(iter(self.masters.values())).is_flat:
            names = sorted(self.names[key] for key in step.idle)
            first_group[SAT_OUT] = {**sat_out, **{each: sat_out.get(each, 0) + 1 for each in names}}


def _watch_for(engine: Any) -> Watch | None:
    if engine.optimizer is engine.basic_optimizer:
        groups = [group["params"] for group in engine.optimizer.param_groups]
        found = [masters.whole(each) for group in groups for each in group]
    elif layout := masters.find(engine.optimizer):
        found, groups = layout
    else:
        return None
    return Watch(engine, found, [each for group in groups for each in group]) if found else None


def skip_idle(module: Any) -> None:
    """Leaves the weights, moments and step count of a parameter with no gradient as they are."""
    module.DeepSpeedEngine._deepwheel_idle = None

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def _configure(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        engine._deepwheel_idle = _watch_for(engine)

    @wrap(module.DeepSpeedEngine, "_take_model_step")
    def _step(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if engine._deepwheel_idle is None:
            return original(engine, *args, **kwargs)
        with engine._deepwheel_idle.stepping(engine):
            return original(engine, *args, **kwargs)

    @wrap(module.DeepSpeedEngine, "destroy")
    def _destroy(original: Function, engine: Any) -> None:
        vars(engine).pop("_deepwheel_idle", None)
        original(engine)
