"""Runs a torch optimizer's step as one native call, which updates all parameters or none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from ..native.abi import BIAS_CORRECTION, Rule
from ..native.interrupts import deferred
from ..native.optimizers import step as native
from ..native.optimizers.batch import Batch, Options
from ..native.tensors import check_dense

State = dict[str, Any]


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
        self._batch = Batch(rule, cpu_only=cpu_only, label=self._labels)
        self._labels.params = self._batch.operands["param"]
        self._state_dtype = torch.float32 if fp32_state else None
        self._state_keys = state_keys or rule.moments
        self._states: list[State] = []
        self._new_states: dict[Tensor, State] = {}

    def add_group(self, group: dict[str, Any], options: Options, steps_before: int = 0) -> None:
        """Adds a group's parameters that have a gradient.

        A parameter with no state yet starts its step count at `steps_before`.
        """
        params = group["params"]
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
            moments = [list(map(itemgetter(key), states)) for key in self._batch.rule.moments]
            steps = [int(state["step"]) + 1 for state in states]
        except KeyError as error:
            param = next(p for p, state in zip(params, states) if error.args[0] not in state)
            raise ValueError(
                f"the state of {self._labels.of(param)} has no {error}. "
                "Was it saved by another kind of optimizer?"
            ) from None
        self._batch.add(options, [params, grads, *moments], steps, copies)
        self._states += states

    def _new_state(self, param: Tensor, steps_before: int) -> State:
        check_dense(f"param of {self._labels.of(param)}", param)
        state: State = {"step": steps_before}
        for key in self._state_keys:
            state[key] = torch.zeros_like(param.data, dtype=self._state_dtype)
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
            self._optimizer.state.update(self._new_states)
            for state in self._states:
                # Not +=: a loaded count can be one tensor that several parameters share.
                state["step"] = state["step"] + 1
        return trust
