"""Steps a flat tensor of many parameters, which may have different step counts or sit out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..abi import BLOCK_VALUES, Rule
from . import moments
from . import step as native
from .batch import Batch, Options


class Run(NamedTuple):
    """Neighbours in a flat tensor that can be stepped as one."""

    where: slice
    behind: int | None  # the steps that they have sat out, or None if they sit this one out


class Flat(NamedTuple):
    """The arrays of a flat parameter, or of a piece of one that starts a block."""

    param: Tensor
    grad: Tensor
    state: Sequence[Tensor]  # the rule's moments, or their blocks
    copy: Tensor | None = None  # receives all of the new parameter
    start: int = 0  # of the piece

    @property
    def has_blocks(self) -> bool:
        return self.state[0].dtype == torch.uint8


def state_between(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Returns the part of a moment, or the blocks, that hold these values."""
    if tensor.dtype == torch.uint8:
        return tensor[start // BLOCK_VALUES : moments.blocks_for(stop)]
    return tensor[start:stop]


class _Span(NamedTuple):
    start: int
    stop: int
    step: int


def _cut_at_blocks(span: _Span, size: int) -> Iterator[tuple[_Span, bool]]:
    """Yields a span's parts, each with whether it has its blocks to itself."""
    first = min(moments.blocks_for(span.start) * BLOCK_VALUES, span.stop)
    last = max(size if span.stop == size else span.stop - span.stop % BLOCK_VALUES, first)
    parts = ((span.start, first, False), (first, last, True), (last, span.stop, False))
    for start, stop, is_whole in parts:
        if start < stop:
            yield _Span(start, stop, span.step), is_whole


def _add(batch: Batch, options: Options, flat: Flat, span: _Span, state: list[Tensor]) -> None:
    where = slice(span.start, span.stop)
    batch.add(
        options._replace(position=flat.start + span.start),
        [[each] for each in (flat.param[where], flat.grad[where], *state)],
        [span.step],
        [None if flat.copy is None else flat.copy[where]],
    )


def _step_shared_blocks(options: Options, step: int, flat: Flat, spans: list[_Span]) -> None:
    """Steps spans that each lie in one block, and share it with others, through float32."""
    blocks, batch = flat.state[0], Batch(Rule.ADAM)
    numbers = sorted({each.start // BLOCK_VALUES for each in spans})
    places = {number: place for place, number in enumerate(numbers)}
    unpacked = moments.unpack(blocks[numbers], len(numbers) * BLOCK_VALUES)
    floats = [each.to(blocks.device) for each in unpacked]
    for span in spans:
        number, offset = divmod(span.start, BLOCK_VALUES)
        start, count = places[number] * BLOCK_VALUES + offset, span.stop - span.start
        _add(batch, options, flat, span, [each.narrow(0, start, count) for each in floats])
    native.run(batch)
    blocks[numbers] = moments.pack(floats[0], floats[1], options.seed + step).to(blocks.device)


def step(rule: Rule, options: Options, count: int, flat: Flat, runs: Sequence[Run] = ()) -> None:
    """Takes step number `count`. `runs` cover the whole parameter; without any, it is one run."""
    size, shared = len(flat.param), []
    batch = Batch(rule, has_blocks=flat.has_blocks, label=lambda row: "the master weights")
    for where, behind in runs or [Run(slice(flat.start, flat.start + size), 0)]:
        start, stop = max(where.start - flat.start, 0), min(where.stop - flat.start, size)
        if start >= stop:
            continue
        if behind is None:
            if flat.copy is not None:
                flat.copy[start:stop] = flat.param[start:stop]
            continue
        span = _Span(start, stop, count - behind)
        for part, is_whole in _cut_at_blocks(span, size) if flat.has_blocks else [(span, True)]:
            if is_whole:
                state = [state_between(each, part.start, part.stop) for each in flat.state]
                _add(batch, options, flat, part, state)
            else:
                shared.append(part)
    native.run(batch)
    if shared:
        _step_shared_blocks(options, count, flat, shared)
