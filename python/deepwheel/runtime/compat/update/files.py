"""Streams the masters and moments of ZeRO-3 through small buffers, from their swap files and back.

The files are those of DeepSpeed's swapper, which would hold a whole sub-group at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...native.abi import BLOCK_BYTES
from ...native.files import locked
from ...native.optimizers.moments import BLOCKS, bytes_for
from ..offload.restoring import MASTER, register_state, swap_file
from .weights import PIECE, pieces_of_weights


class _Piece(NamedTuple):
    group: int  # the index of its sub-group
    start: int


class _Part(NamedTuple):
    """One tensor's share of a piece."""

    memory: Tensor  # as bytes, with any padding that ends the file
    path: Path
    offset: int


def _handle(zero: Any) -> Any:
    swapper = zero.optimizer_swapper
    return getattr(swapper, "aio_handle", None) or swapper.write_aio_handle


class Stream:
    """Reads the next piece and writes the last while the present one is stepped."""

    def __init__(self) -> None:
        self._slots: list[dict[str, Tensor]] = [{}, {}, {}]
        self._ahead: _Piece | None = None
        self._behind: list[_Part] = []  # stepped, and yet to be written

    def _parts(self, zero: Any, piece: _Piece, names: Sequence[str], slot: int) -> dict[str, _Part]:
        swapper, master = zero.optimizer_swapper, zero.fp32_partitioned_groups_flat[piece.group]
        size, parts = zero.fp16_partitioned_groups_flat_numel[piece.group], {}
        stop = min(piece.start + PIECE, size)
        padded = swapper._io_aligned_numel(size) if stop == size else stop
        for name in names:
            low, high = (
                (bytes_for(piece.start), bytes_for(stop))
                if name == BLOCKS
                else (piece.start * master.element_size(), padded * master.element_size())
            )
            buffers = self._slots[slot]
            if name not in buffers or len(buffers[name]) < high - low:
                buffers[name] = locked.zeros(high - low, torch.uint8)
            path = swap_file(swapper.swap_folder, name, master)
            parts[name] = _Part(buffers[name][: high - low], path, low)
        return parts

    def _read(self, zero: Any, piece: _Piece, names: Sequence[str]) -> None:
        """Starts to fill the second slot. State that does not exist yet is zeros."""
        state = zero.optimizer.state.get(zero.fp32_partitioned_groups_flat[piece.group], {})
        for name, part in self._parts(zero, piece, names, 1).items():
            if name == MASTER or name in state:
                _handle(zero).async_pread(*part)
            else:
                part.memory.zero_()
        self._ahead = piece

    @staticmethod
    def _after(zero: Any, piece: _Piece) -> _Piece | None:
        if piece.start + PIECE < zero.fp16_partitioned_groups_flat_numel[piece.group]:
            return _Piece(piece.group, piece.start + PIECE)
        later = range(piece.group + 1, len(zero.fp16_groups))
        return next((_Piece(i, 0) for i in filter(zero._swappable_optimizer_subgroup, later)), None)

    def pieces(
        self, zero: Any, index: int, keys: Sequence[str], *, writes: bool = True
    ) -> Iterator[tuple[int, Tensor, dict[str, Tensor]]]:
        """Yields each piece's start, master weights and state, and then writes it back."""
        master, names = zero.fp32_partitioned_groups_flat[index], (MASTER, *keys)
        size = zero.fp16_partitioned_groups_flat_numel[index]
        for piece in (_Piece(index, start) for start in range(0, size, PIECE)):
            if self._ahead != piece:
                _handle(zero).wait()
                self._read(zero, piece, names)
            behind, self._behind = self._behind, []
            _handle(zero).wait()
            self._slots.append(self._slots.pop(0))
            if following := self._after(zero, piece):
                self._read(zero, following, names)
            for part in behind:
                _handle(zero).async_pwrite(*part)
            parts, count = self._parts(zero, piece, names, 0), min(PIECE, size - piece.start)
            tensors = {
                name: part.memory.view(-1, BLOCK_BYTES)
                if name == BLOCKS
                else part.memory.view(master.dtype)[:count]
                for name, part in parts.items()
            }
            yield piece.start, tensors.pop(MASTER), tensors
            self._behind = [*parts.values()] if writes else []
        if keys and not any(key in zero.optimizer.state[master] for key in keys):
            register_state(zero, index, keys)

    def finish(self, zero: Any) -> None:
        behind, self._behind, self._ahead = self._behind, [], None
        for part in behind:
            _handle(zero).async_pwrite(*part)
        _handle(zero).wait()


def write_masters(zero: Any, index: int) -> None:
    """Creates the file of a sub-group's master weights from the model's."""
    swapper, master = zero.optimizer_swapper, zero.fp32_partitioned_groups_flat[index]
    size = zero.fp16_partitioned_groups_flat_numel[index]
    (path,) = swapper._get_swap_paths(parameters=[master], num_elems=[size])
    padding = master.new_zeros(swapper._io_aligned_numel(size) - size)
    offset = 0
    for values in chain(pieces_of_weights(zero, index), [padding]):
        _handle(zero).sync_pwrite(values.to("cpu", master.dtype), path, offset)
        offset += len(values) * master.element_size()
