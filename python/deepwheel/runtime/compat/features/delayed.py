"""ZenFlow's delayed updates, which a worker computes while training goes on.

The worker steps copies. It hands back new moments and a change to add to the weights, so that
whatever happens to the weights meanwhile is kept.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...native.interrupts import deferred
from ..training.pieces import Piece
from .worker import Worker

State = dict[str, Any]


class WorkerError(RuntimeError):
    """An update failed in the worker. It is raised again until a checkpoint is loaded."""


@functools.cache
def _without_finalizer(kind: type) -> type:
    """The finalizers of DeepSpeed's optimizers destroy native state that a twin only shares."""
    return type(kind.__name__, (kind,), {"__del__": lambda self: None})


def _twin_of(optimizer: Any) -> Any:
    """Returns an optimizer with the same settings, and with no groups or state."""
    kind: Any = type(optimizer)
    twin: Any = object.__new__(_without_finalizer(kind))
    # A method that was replaced on the instance is bound to the original.
    own = {k: v for k, v in vars(optimizer).items() if not callable(getattr(kind, k, None))}
    vars(twin).update(own, param_groups=[], state=defaultdict(dict))
    return twin


@dataclass
class _Update:
    """One update of one master tensor."""

    total: Tensor  # the sum of the gradients, which is left as zeros
    count: int  # of the gradients
    selected: Tensor  # the elements that have had these gradients already
    settings: State  # the group's, as they were at the update's step
    # The pieces that sit the update out, and what they are still owed of the one before.
    idle: list[tuple[Piece, Tensor]] = field(default_factory=list)

    @torch.no_grad()
    def compute(self, optimizer: Any, change: Tensor, dtype: torch.dtype, state: State) -> State:
        """Turns `change` from the weights into their change, and returns the next state."""
        weights = change.to(dtype, copy=True)
        weights.grad = self.total.div_(self.count)
        optimizer.param_groups = [{**self.settings, "params": [weights]}]
        optimizer.state[weights] = {
            name: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            for name, value in state.items()
        }
        optimizer.step()
        stepped: State = optimizer.state.pop(weights)
        optimizer.param_groups = []
        torch.sub(weights, change, out=change)
        change[self.selected] = 0
        for piece, owed in self.idle:
            piece.of(change).copy_(owed)
            for name, value in stepped.items():
                if getattr(value, "shape", None) == weights.shape:
                    piece.of(value)[:] = piece.of(state[name]) if name in state else 0
        self.total.zero_()
        return stepped


class DelayedUpdates:
    """Holds each master tensor's update from its own step until the next update's.

    Without a worker it only lands the changes that came with a checkpoint.
    """

    def __init__(
        self,
        optimizer: Any,
        pieces: dict[Tensor, list[Piece]],
        worker: Worker | None,
        on_new_state: Callable[[], None],
    ) -> None:
        self._optimizer, self._pieces, self.worker = optimizer, pieces, worker
        self._on_new_state = on_new_state
        self._changes: dict[Tensor, Tensor] = {}  # in float32; the worker's while it runs
        self._spares: dict[Tensor, Tensor] = {}  # zeros, once the worker is done
        self._due: dict[Tensor, _Update | None] = {}  # the masters whose change has just landed
        self._running: dict[Tensor, Future[State]] = {}
        self.resets = 0

    def land(self, master: Tensor) -> None:
        """Adds the last update's change to the weights. collect() must have been called."""
        if master in self._changes:
            master.add_(self._changes[master])
            self._due[master] = None

    def queue(
        self, master: Tensor, total: Tensor, count: int, selected: Tensor, group: State
    ) -> Tensor:
        """Takes a sum of gradients for the next start(). Returns zeros for the sum to come."""
        settings = copy.deepcopy({k: v for k, v in group.items() if k != "params"})
        self._due[master] = _Update(total, count, selected, settings)
        spare, self._spares[master] = self._spares.get(master), total
        return torch.zeros_like(total) if spare is None else spare

    @torch.no_grad()
    def start(self, idle: Container[int] = ()) -> None:
        """Gives the queued updates to the worker, once a step is over.

        `idle` has the ids of the parameters that sat that step out, and so got no change.
        """
        with deferred():
            for master in list(self._due):
                self._start(master, self._due[master], idle)
                del self._due[master]

    def _start(self, master: Tensor, update: _Update | None, idle: Container[int]) -> None:
        change = self._changes.get(master)
        if change is None:
            change = self._changes[master] = torch.zeros_like(master, dtype=torch.float32)
        pieces = [each for each in self._pieces[master] if id(each.parameter) in idle]
        owed = [(each, each.of(change).clone()) for each in pieces]
        if update is not None and self.worker is not None:
            update.idle, state = owed, dict(self._optimizer.state.get(master, {}))
            given = _twin_of(self._optimizer), change.copy_(master), master.dtype, state
            self._running[master] = self.worker.submit(functools.partial(update.compute, *given))
        elif owed:
            change.zero_()
            for piece, values in owed:
                piece.of(change).copy_(values)
        else:
            del self._changes[master]

    def collect(self) -> None:
        """Waits for the worker, and gives its moments to the optimizer. The weights stay."""
        self.start()
        if self.worker is None or not self._running:
            return
        self.worker.wait()
        for error in filter(None, (each.exception() for each in self._running.values())):
            raise WorkerError(
                f"ZenFlow's worker failed, and its update is lost: {error!r}. "
                "Resume from the last checkpoint."
            ) from error
        with deferred():
            for master, future in self._running.items():
                self._optimizer.state[master].update(future.result())
            self._running.clear()
            self._on_new_state()

    def changes(self) -> list[Tensor | None]:
        """Returns the change that each master is owed. collect() must have been called."""
        return [self._changes.get(master) for master in self._pieces]

    def reset(self, changes: list[Tensor | None]) -> None:
        """Drops the updates in flight, failed ones too, and takes these changes instead."""
        if self.worker is not None:
            self.worker.wait()
        self._due, self._running, self._spares = {}, {}, {}
        self.resets += 1
        pairs = zip(self._pieces, changes)
        self._changes = {master: each for master, each in pairs if each is not None}
