"""Runs a torch optimizer's step as one native call, which updates all parameters or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from ..native import memory
from ..native.abi import BIAS_CORRECTION, STOCHASTIC, Rule
from ..native.interrupts import deferred
from ..native.optimizers import moments, runs
from ..native.optimizers import step as native
from ..native.optimizers.batch import Batch, Options
from ..native.tensors import check_dense

State = dict[str, Any]

# An optimizer may have this attribute for one step: by the id of a flat parameter, its Runs.
RUNS = "_deepwheel_runs"


def runs_of(optimizer: object) -> Mapping[int, Sequence[runs.Run]]:
    return vars(optimizer).get(RUNS, {})  # type: ignore[no-any-return]


def new_state(
    param: Tensor, keys: Sequence[str], dtype: torch.dtype | None, steps_before: int = 0
) -> State:
    """Returns the state of a parameter that has not been stepped."""
    state: State = {"step": steps_before}
    for key in keys:
        if key == moments.BLOCKS:
            state[key] = moments.zeros(param.numel(), param.device)
        elif param.is_cpu and param.is_contiguous():
            state[key] = memory.zeros(param.numel(), dtype or param.dtype).view(param.shape)
        else:
            state[key] = torch.zeros_like(param.data, dtype=dtype)
    return state


class _Labels:
    """Names a batch row by its place in param_groups, for errors. The names are built lazily."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.params: list[Tensor] = []

    @cached_property
    def _places(self) -> dict[int, str]:
        return {
            id(param): f"param_groups[{g}]['params'][{p}]"
            for g, group in enumerate(self._optimizer.param_groups)
            for p, param in enumerate(group["params"])
        }

    def of(self, param: Tensor) -> str:
        return self._places[id(param)]

    def __call__(self, row: int) -> str:
        return self.of(self.params[row])


class WholeStep:
    """Collects an optimizer's parameters and state, and then steps them all in run().

    The optimizer's state and step counts change only if the step succeeds.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        rule: Rule,
        *,
        cpu_only: bool = False,
        fp32_state: bool = False,
        state_keys: Sequence[str] = (),
    ) -> None:
        """`state_keys` names the state tensors to create, if not just the rule's moments."""
        self._optimizer = optimizer
        self._labels = _Labels(optimizer)
        has_blocks = moments.BLOCKS in state_keys
        self._batch = Batch(rule, cpu_only=cpu_only, has_blocks=has_blocks, label=self._labels)
        self._labels.params = self._batch.operands["param"]
        self._state_dtype = torch.float32 if fp32_state else None
        self._state_keys = state_keys or rule.moments
        self._states: list[State] = []
        self._new_states: dict[Tensor, State] = {}
        self._in_runs: list[tuple[Options, Tensor, State]] = []

    def add_group(self, group: dict[str, Any], options: Options, steps_before: int = 0) -> None:
        """Adds a group's parameters that have a gradient.

        A parameter with no state yet starts its step count at `steps_before`.
        """
        params = group["params"]
        if in_runs := runs_of(self._optimizer):
            for param in (each for each in params if id(each) in in_runs):
                state = self._optimizer.state.get(param) or self._new_state(param, steps_before)
                self._in_runs.append((options, param, state))
                self._states.append(state)
            params = [each for each in params if id(each) not in in_runs]
        grads = list(map(attrgetter("grad"), params))
        if type(None) in set(map(type, grads)):
            params = [param for param, grad in zip(params, grads) if grad is not None]
            grads = [grad for grad in grads if grad is not None]
        self.add(options, params, grads, steps_before=steps_before)

    def add(
        self,
        options: Options,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        copies: Sequence[Tensor | None] | None = None,
        steps_before: int = 0,
    ) -> None:
        find = self._optimizer.state.get
        states = [find(param) or self._new_state(param, steps_before) for param in params]
        try:
            columns = [list(map(itemgetter(key), states)) for key in self._batch.state_keys]
            steps = [int(state["step"]) + 1 for state in states]
        except KeyError as error:
            param = next(p for p, state in zip(params, states) if error.args[0] not in state)
            raise ValueError(
                f"the state of {self._labels.of(param)} has no {error}. "
                "Was it saved by another kind of optimizer?"
            ) from None
        self._batch.add(options, [params, grads, *columns], steps, copies)
        self._states += states

    def _new_state(self, param: Tensor, steps_before: int) -> State:
        check_dense(f"param of {self._labels.of(param)}", param)
        state = new_state(param, self._state_keys, self._state_dtype, steps_before)
        self._new_states[param] = state
        return state

    def _refuse_capture(self) -> None:
        params, options = self._batch.operands["param"], self._batch.options
        is_captured = params and params[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if is_captured and any(each.flags & BIAS_CORRECTION for each in options):
            raise RuntimeError(
                "A CUDA graph would repeat this step's bias correction at every replay. "
                "Call step() outside the capture, or set bias_correction=False."
            )
        is_random = moments.BLOCKS in self._state_keys or any(o.flags & STOCHASTIC for o in options)
        if is_captured and is_random:
            raise RuntimeError(
                "A CUDA graph would repeat this step's random rounding at every replay. Call "
                "step() outside the capture, or leave out state_bits and stochastic_rounding."
            )

    def run(self) -> list[Tensor]:
        """Takes the step, and updates the optimizer's state. Returns LAMB's trust ratios."""
        params = self._batch.operands["param"]
        if len(set(map(id, params))) < len(params):
            last_rows = {id(param): row for row, param in enumerate(params)}
            twice = next(p for row, p in enumerate(params) if last_rows[id(p)] != row)
            raise ValueError(f"{self._labels.of(twice)} is listed twice. List each parameter once.")
        self._refuse_capture()
        with deferred():
            trust = native.run(self._batch)
            for options, param, state in self._in_runs:
                tensors = [state[key] for key in self._batch.state_keys]
                assert param.grad is not None
                flat = runs.Flat(param.detach(), param.grad, tensors)
                own = runs_of(self._optimizer)[id(param)]
                runs.step(self._batch.rule, options, int(state["step"]) + 1, flat, own)
            self._optimizer.state.update(self._new_states)
            for state in self._states:
                # Not +=: a loaded count can be one tensor that several parameters share.
                state["step"] = state["step"] + 1
        return trust
