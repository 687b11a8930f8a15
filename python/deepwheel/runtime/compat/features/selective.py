"""ZenFlow's rule: important columns step every time, and the others now and then."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..optimizers.precision import SEED
from ..patching import Function, swapped
from ..training.pieces import KEEP_WHOLE, Piece, accelerator_device
from .delayed import DelayedUpdates


@dataclass(frozen=True)
class Schedule:
    """ZenFlow's settings. Steps are counted from 0, and a skipped step does not count."""

    ratio: float
    warm_up: int
    select_interval: int  # 0 to select only once
    update_interval: int  # 0 to go by the gradients
    auto_ratio: float

    def selects_at(self, step: int) -> bool:
        is_due = self.select_interval > 0 and step % self.select_interval == 0
        return step == self.warm_up or (step > self.warm_up and is_due)

    def updates_at(self, step: int) -> bool:
        is_due = self.update_interval > 0 and (step + 1 - self.warm_up) % self.update_interval == 0
        return is_due or self.selects_at(step + 1)


@dataclass
class _Progress:
    """What ZenFlow keeps for one master tensor. A checkpoint holds all of it."""

    columns: list[Tensor]  # each matrix's selected columns
    index: Tensor  # the selected elements of the master tensor
    state: dict[str, Any]  # the optimizer's, for those elements
    pending: Tensor  # the sum of the gradients since the last update
    # For each matrix, the mean gradient size of the selected columns and of the rest, summed
    # over the same steps.
    sizes: list[Tensor] = field(default_factory=list)


def _matrices(pieces: list[Piece]) -> list[Piece]:
    return [piece for piece in pieces if len(piece.shape) > 1]


def _width(piece: Piece) -> int:
    return piece.shape[1:].numel()


def _column_sizes(gradient: Tensor, pieces: list[Piece]) -> list[Tensor]:
    """Returns the sum of absolute values in each column of each matrix, over all ranks."""
    from deepspeed import comm

    sums = []
    for piece in pieces:
        width = _width(piece)
        padding = piece.start % width, -(piece.start + piece.length) % width
        rows = torch.nn.functional.pad(piece.of(gradient), padding).view(-1, width)
        sums.append(rows.abs().sum(0, dtype=torch.float32))
    if sums and comm.get_world_size(pieces[0].ranks) > 1:
        joined = torch.cat(sums).to(accelerator_device())
        comm.all_reduce(joined, group=pieces[0].ranks)
        return list(torch.split(joined.to(gradient.device), [len(each) for each in sums]))
    return sums


def _index_of(piece: Piece, columns: Tensor | None) -> Tensor:
    """Returns where the columns lie in the master tensor. None stands for all of the piece."""
    start, end = piece.start, piece.start + piece.length
    if columns is None:
        return torch.arange(piece.offset, piece.offset + piece.length, device="cpu")
    width = _width(piece)
    rows = torch.arange(start // width, -(-end // width), device="cpu")
    index = (rows[:, None] * width + columns).view(-1)
    return index[(index >= start) & (index < end)] + (piece.offset - start)


class SelectiveSteps:
    """Stands in for the step() of an optimizer that treats each element on its own.

    The optimizer's own state takes every update, with the mean gradient. The selected elements
    follow a second state, which starts as a copy of the first whenever columns are selected.
    If `delayed` has a worker, each update reaches the weights at the step of the next one.
    """

    def __init__(
        self,
        optimizer: Any,
        pieces: dict[Tensor, list[Piece]],
        schedule: Schedule,
        delayed: DelayedUpdates,
    ) -> None:
        self._optimizer, self._pieces, self._schedule = optimizer, pieces, schedule
        self._delayed = delayed
        self._plain_step: Function = optimizer.step
        self._progress: dict[Tensor, _Progress] = {}
        self._steps = self._waited = 0
        self._is_overdue = self._has_stepped = False

    def begin_step(self) -> None:
        """Waits for the worker, if the coming step needs its result."""
        self._delayed.start()
        if self._is_updating() or self._schedule.selects_at(self._steps):
            self._delayed.collect()
        self._keep_whole()

    @torch.no_grad()
    def step(self) -> None:
        """Steps the master tensors that ZeRO has put in the optimizer's groups."""
        self._has_stepped = True
        if self._steps < self._schedule.warm_up:
            self._plain_step()
            return
        for group in self._optimizer.param_groups:
            for master in group["params"]:
                self._step(master, master.grad, group)

    def finish_step(self) -> None:
        """Counts a step, once all the master tensors have taken it."""
        if not self._has_stepped:
            return
        if self._steps >= self._schedule.warm_up:
            self._waited = 0 if self._is_updating() else self._waited + 1
            sizes = [pair for each in self._progress.values() for pair in each.sizes]
            ready = sum(bool(rest * self._waited >= selected) for selected, rest in sizes)
            needed = int(self._schedule.auto_ratio * len(sizes))
            self._is_overdue = not self._schedule.update_interval and self._waited > 0
            self._is_overdue &= ready >= needed
        self._steps, self._has_stepped = self._steps + 1, False
        self._keep_whole()

    def state_dict(self) -> dict[str, Any]:
        found = [self._progress.get(master) for master in self._pieces]
        counts = self._steps, self._waited, self._is_overdue
        progress = [each and dict(vars(each)) for each in found]
        return {"counts": counts, "progress": progress, "changes": self._delayed.changes()}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        """Restores the state, or starts from the beginning if there is none."""
        saved = copy.deepcopy(saved) or {"counts": (0, 0, False), "progress": []}
        self._steps, self._waited, self._is_overdue = saved["counts"]
        pairs = zip(self._pieces, saved["progress"])
        self._progress = {master: _Progress(**each) for master, each in pairs if each}
        self._delayed.reset(saved.get("changes", []))
        self._keep_whole()

    def _keep_whole(self) -> None:
        for state in self._optimizer.state.values():
            if state and self._steps >= self._schedule.warm_up:  # An empty state is yet to be made.
                state[KEEP_WHOLE] = True

    def _is_updating(self) -> bool:
        return self._is_overdue or self._schedule.updates_at(self._steps)

    def _step(self, master: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if self._schedule.selects_at(self._steps) or master not in self._progress:
            self._select(master, gradient)
        progress = self._progress[master]
        if not self._schedule.update_interval:
            self._measure(progress, _column_sizes(gradient, _matrices(self._pieces[master])))
        if self._is_updating():
            self._delayed.land(master)
        selected = master[progress.index]
        if selected.numel():
            self._optimizer.state[selected] = progress.state
            try:
                self._step_alone(selected, gradient[progress.index], group)
            finally:
                progress.state = self._optimizer.state.pop(selected)
        progress.pending += gradient
        if self._is_updating():
            self._update(master, progress, group)
        master[progress.index] = selected

    def _update(self, master: Tensor, progress: _Progress, group: dict[str, Any]) -> None:
        total, count = progress.pending, self._waited + 1
        if self._delayed.worker is None:
            self._step_alone(master, total.div_(count), group)
            total.zero_()
        else:
            progress.pending = self._delayed.queue(master, total, count, progress.index, group)
        progress.sizes = []

    def _step_alone(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        former, weights.grad = weights.grad, gradient
        alone = {**group, "params": [weights]}
        try:
            with swapped(self._optimizer, "param_groups", [alone]):
                self._plain_step()
        finally:
            weights.grad = former
        if SEED in alone:  # A group's first step draws it, and checkpoints must hold it.
            group[SEED] = alone[SEED]

    def _select(self, master: Tensor, gradient: Tensor) -> None:
        pieces, ratio = self._pieces[master], self._schedule.ratio
        columns = [
            sizes.topk(max(1, int(len(sizes) * ratio))).indices.sort().values
            for sizes in _column_sizes(gradient, _matrices(pieces))
        ]
        chosen = iter(columns)
        parts = [_index_of(each, next(chosen) if len(each.shape) > 1 else None) for each in pieces]
        index = torch.cat([master.new_zeros(0, dtype=torch.int64), *parts])
        state = {
            name: value[index] if getattr(value, "ndim", 0) else copy.deepcopy(value)
            for name, value in self._optimizer.state.get(master, {}).items()
        }
        former = self._progress.get(master)
        pending = former.pending if former else torch.zeros_like(gradient)
        self._progress[master] = _Progress(columns, index, state, pending)

    @staticmethod
    def _measure(progress: _Progress, column_sizes: list[Tensor]) -> None:
        now = []
        for sizes, columns in zip(column_sizes, progress.columns):
            selected, others = sizes[columns].sum(), len(sizes) - len(columns)
            rest = (sizes.sum() - selected) / others if others else selected
            now.append(torch.stack([selected / len(columns), rest]))
        progress.sizes = [*map(torch.add, progress.sizes, now)] if progress.sizes else now
