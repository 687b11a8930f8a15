"""Splits a block-sparse layout into tiles, each of which is one batch of dense matmuls.

A sparse tensor is [batch, set blocks, block, block], in the layout's row-major order. A dense one
is [batch, heads, length, size].
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import tile

_MOST_ROWS = 256  # of scores in one matmul, which is enough to make it efficient


class Bands(NamedTuple):
    """Bands of one shape. A band is some of a head's rows of blocks that have the same columns."""

    rows: Tensor  # [bands, rows], numbered through all heads
    columns: Tensor  # [bands, columns], likewise
    blocks: Tensor  # [bands, rows, columns]: their places in a sparse tensor

    def _numbers(self, dense: Tensor, of_rows: bool) -> Tensor:
        """Numbers blocks through the batch too: torch threads a gather only along dimension 0."""
        numbers = (self.rows if of_rows else self.columns).flatten()
        if len(dense) == 1:
            return numbers
        firsts = torch.arange(len(dense), device=dense.device) * dense.shape[1]
        return (firsts[:, None] + numbers).flatten()

    def take(self, dense: Tensor, of_rows: bool) -> Tensor:
        """Gathers the rows or columns from [batch, all heads' blocks, block, size], as floats."""
        taken = dense.flatten(0, 1).index_select(0, self._numbers(dense, of_rows)).float()
        return taken.view(len(dense), len(self.rows), -1, dense.shape[-1])

    def add_to(self, dense: Tensor, values: Tensor, of_rows: bool) -> None:
        shape = -1, *dense.shape[2:]
        values = values.view(shape).to(dense.dtype)
        dense.view(shape).index_add_(0, self._numbers(dense, of_rows), values)

    def take_blocks(self, sparse: Tensor) -> Tensor:
        """Gathers the blocks side by side: [batch, bands, rows of values, columns of values]."""
        taken = sparse.index_select(1, self.blocks.flatten()).unflatten(1, self.blocks.shape)  # type: ignore[no-untyped-call]
        return tile.dense_floats(taken.transpose(3, 4)).flatten(4).flatten(2, 3)

    def put_blocks(self, sparse: Tensor, values: Tensor) -> None:
        (bands, rows, columns), (height, width) = self.blocks.shape, sparse.shape[2:]
        values = values.view(len(values), bands, rows, height, columns, width).transpose(3, 4)
        sparse.index_copy_(1, self.blocks.flatten(), values.to(sparse.dtype).flatten(1, 3))


class Layout:
    """Which blocks are set, as [heads, rows, columns]."""

    def __init__(self, is_set: Tensor, block: int, numbers: Tensor | None = None) -> None:
        """`numbers` gives the blocks' places, if they are not in this layout's own order."""
        if is_set.dim() not in (2, 3) or block < 1:
            raise ValueError(
                f"The layout has shape {tuple(is_set.shape)} and blocks of {block}. It must be "
                "[heads, rows, columns] or [rows, columns], with blocks of 1 or more."
            )
        self.is_set, self.block = (is_set.cpu() != 0).view(-1, *is_set.shape[-2:]), block
        self.heads, self.rows, self.columns = self.is_set.shape
        self.count = int(self.is_set.sum())
        if numbers is None:
            numbers = self.is_set.flatten().cumsum(0, dtype=torch.int32).view_as(self.is_set) - 1
        self._numbers = numbers
        self._bands: dict[torch.device, list[Bands]] = {}

    @functools.cached_property
    def transposed(self) -> Layout:
        """The layout of a sparse tensor's transpose, once each of its blocks is transposed."""
        return Layout(self.is_set.mT.contiguous(), self.block, self._numbers.mT)

    def _find_bands(self, device: torch.device) -> Iterator[Bands]:
        is_set = self.is_set.flatten(0, 1)
        alike: dict[tuple[int, bytes], list[int]] = {}
        for row, pattern in enumerate(is_set.numpy()):
            alike.setdefault((row // self.rows, pattern.tobytes()), []).append(row)
        by_shape: dict[tuple[int, int], list[list[int]]] = {}
        step = max(1, _MOST_ROWS // self.block)
        for (_, pattern), rows in alike.items():
            for band in (rows[first : first + step] for first in range(0, len(rows), step)):
                by_shape.setdefault((len(band), pattern.count(1)), []).append(band)
        for (_, width), bands in by_shape.items():
            if width:
                rows_of = torch.tensor(bands, device="cpu")
                columns = is_set[rows_of[:, 0]].nonzero()[:, 1].view(-1, width)
                blocks = self._numbers.flatten(0, 1)[rows_of[:, :, None], columns[:, None]].long()
                columns = columns + rows_of[:, :1] // self.rows * self.columns
                yield Bands(rows_of.to(device), columns.to(device), blocks.to(device))

    def tiles(self, like: Tensor, size: int = 0) -> Iterator[tuple[slice, Bands]]:
        """Yields part of the batch with some bands. `size` is that of the dense rows to gather."""
        if like.device not in self._bands:
            with torch.inference_mode(False):
                self._bands[like.device] = [*self._find_bands(like.device)]
        for bands in self._bands[like.device]:
            count, rows, columns = bands.blocks.shape
            values = columns * self.block * max(rows * self.block, size)
            room = max(1, tile.TILE_VALUES[like.device.type] // values)
            step = max(1, room // count)
            for first in range(0, len(like), step):
                for parts in zip(*(torch.split(each, room) for each in bands)):
                    yield slice(first, first + step), Bands(*parts)

    def in_blocks(self, dense: Tensor) -> Tensor:
        """Returns a dense tensor as [batch, all heads' blocks, block, size]."""
        batch, _, length, size = dense.shape
        shape = batch, self.heads * (length // self.block), self.block, size
        return dense.expand(-1, self.heads, -1, -1).contiguous().view(shape)

    def sparse_form(self, bias: Tensor) -> Tensor:
        """Picks the set blocks of [batch, heads, rows, columns]. Any but the last may be 1."""
        batch, heads, height, _ = bias.shape
        head, row, column = self.is_set.nonzero().to(bias.device).unbind(1)
        rows = self.rows if height > 1 else 1
        blocks = bias.reshape(batch, heads, rows, -1, self.columns, self.block).transpose(3, 4)
        return blocks[:, head % heads, row % rows, column]
