"""The second pass: scales and clips the sums, steps a master, and writes the model's weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...native.abi import Rule
from ...native.optimizers import runs
from ...native.optimizers.batch import Options
from ...native.optimizers.moments import BLOCKS, bytes_for
from ...ops.whole_step import new_state, runs_of
from ..optimizers.precision import state_dtype
from ..optimizers.steps import UPDATE
from ..patching import overridden
from .weights import PIECE, Weights

Piece = tuple[int, Tensor, dict[str, Tensor]]  # its start, its master weights and its state
Pieces = Callable[[Sequence[str]], Iterable[Piece]]  # by the keys of the state


def scale_of(unscale: Callable[[Tensor], object]) -> float:
    """Returns the factor by which a release's own unscaling and clipping multiply a gradient."""
    probe = torch.ones(1, dtype=torch.float32, device="cpu")
    with torch.no_grad():
        unscale(probe)
    return probe.item()


def pieces_in_memory(master: Tensor, state: dict[str, Tensor], length: int) -> Iterator[Piece]:
    for start in range(0, len(master), length):
        stop = min(start + length, len(master))
        parts = {key: runs.state_between(each, start, stop) for key, each in state.items()}
        yield start, master.detach()[start:stop], parts


def _state_in_memory(optimizer: Any, master: Tensor, keys: Sequence[str]) -> dict[str, Tensor]:
    if not (state := optimizer.state[master]):
        state.update(new_state(master, keys, state_dtype(optimizer, master)))
    for key in keys:
        size = bytes_for(len(master)) if key == BLOCKS else len(master)
        if key not in state or state[key].numel() != size:
            raise ValueError(
                f"The optimizer's state has no {key} for {len(master)} values. "
                "Was it saved by another kind of optimizer, or for another model?"
            )
    return {key: state[key] for key in keys}


@contextmanager
def stepping(
    optimizer: Any, sums: Tensor, scale: float, weights: Weights, pieces: Pieces | None = None
) -> Iterator[None]:
    """Makes optimizer.step() take the second pass over the one master that ZeRO has put in it.

    Without `pieces`, the master and its state are in memory.
    """
    if not math.isfinite(scale):  # Older releases step on, and the weights must show it.
        sums.mul_(scale)
        scale = 1.0

    def update(master: Tensor, rule: Rule, options: Options, keys: Sequence[str]) -> None:
        options = options._replace(grad_scale=options.grad_scale * scale)
        before = optimizer.state.get(master, {}).get("step", 0)
        own_runs = runs_of(optimizer).get(id(master), ())
        used = (BLOCKS,) if BLOCKS in keys else rule.moments
        needed = used if before else keys
        if pieces:
            source = pieces(needed)
        else:
            length = max(len(master), 1) if weights.is_direct else PIECE
            source = pieces_in_memory(master, _state_in_memory(optimizer, master, needed), length)
        for start, values, state in source:
            stop = start + len(values)
            place = weights.place(start, stop)
            copy = None if place.data_ptr() == values.data_ptr() else place
            flat = runs.Flat(values, sums[start:stop], [state[key] for key in used], copy, start)
            runs.step(rule, options, int(before) + 1, flat, own_runs)
            weights.send(start, place)
        optimizer.state[master]["step"] = before + 1

    with overridden(optimizer, **{UPDATE: update}):
        yield
