"""What Reflow's two ops share: a step that gives the new weights first, and the state later.

Both halves run one kernel on the same inputs, so the weights are the later master's, rounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..native.abi import COPY_ONLY, Rule
from ..native.optimizers.batch import Options
from . import team
from .calls import update_one


def gradient_factor(combined_scale: float, maximize: bool = False) -> float:
    """Returns what the gradients are multiplied by."""
    if not (combined_scale and math.isfinite(combined_scale)):
        raise ValueError(f"combined_scale is {combined_scale}, but must be finite and not 0")
    return (-1 if maximize else 1) / float(combined_scale)


class SplitStep(NamedTuple):
    """One step of one range. `tensors` is the master, its gradient and its moments."""

    rule: Rule
    options: Options
    step: int
    threads: int
    tensors: Sequence[Tensor]

    def write_state(self) -> None:
        with team.fitted(self.threads):
            update_one(self.rule, self.options, self.step, self.tensors)

    def write_weights(
        self, weights: Tensor, work: ReadyWork | None = None, offset: int = 0
    ) -> None:
        """Changes only `weights`. With `work`, that happens when it runs."""
        if work is not None:
            work.add(self, weights, offset)
            return
        options = self.options._replace(flags=self.options.flags | COPY_ONLY)
        with team.fitted(self.threads):
            update_one(self.rule, options, self.step, self.tensors, weights)


class ReadyWork:
    """Ranges of new weights, each chunk of which goes to a GPU while the next is computed."""

    def __init__(self, destination: Tensor, stream: Any, chunk_elems: int) -> None:
        if chunk_elems < 1 or destination.dim() != 1:
            raise ValueError("ReadyWork needs a flat destination, and chunk_elems of at least 1")
        self._destination, self._stream, self._chunk = destination.detach(), stream, chunk_elems
        self._ranges: list[tuple[SplitStep, Tensor, Tensor]] = []
        self._has_started = self._is_cancelled = False

    def add(self, step: SplitStep, weights: Tensor, offset: int) -> None:
        size, room = weights.numel(), self._destination.numel()
        if self._has_started:
            raise RuntimeError("This ReadyWork has started. Make another for further ranges.")
        if any(each.shape != (size,) for each in (weights, *step.tensors)):
            raise ValueError("The tensors of a range must be flat, and have one size.")
        if not 0 <= offset <= room - size:
            raise ValueError(f"{size} values at {offset} do not fit in a destination of {room}")
        if weights.dtype != self._destination.dtype:
            raise TypeError(f"The destination is {self._destination.dtype}, not {weights.dtype}")
        self._ranges.append((step, weights, self._destination[offset : offset + size]))

    def cancel(self) -> None:
        """Makes run() return after its present chunk. Any thread may call it."""
        self._is_cancelled = True

    def run(self, take_next: Callable[[], ReadyWork | None]) -> None:
        """Does this work, and then each that `take_next` returns, until that is None."""
        work: ReadyWork | None = self
        while work is not None:
            work._has_started = True
            for step, weights, destination in work._ranges:
                for start in range(0, weights.numel(), work._chunk):
                    if self._is_cancelled:
                        return
                    chunk = slice(start, start + work._chunk)
                    part = step._replace(tensors=[each[chunk] for each in step.tensors])
                    part.write_weights(weights[chunk])
                    with torch.cuda.stream(work._stream) if destination.is_cuda else nullcontext():
                        destination[chunk].copy_(weights[chunk], non_blocking=True)
            work = None if self._is_cancelled else take_next()
