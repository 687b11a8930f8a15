"""Matmuls with frozen, quantized weights. Backward fetches them again, and so keeps no copy."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, Union

import torch
from torch import Tensor

from ..native import executor, memory
from ..native.matmul import FEW_ROWS, multiply, working_dtype
from ..native.minifloats import QUAD, Packed
from ..native.tensors import check_dense, check_if_dense
from . import codec

TILE_VALUES = {"cpu": 1 << 21, "other": 1 << 25}

_kept = threading.local()


class PackedMatrix(NamedTuple):
    """A weight matrix that is stored as packed minifloats."""

    packed: Packed
    height: int
    width: int

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        values = codec.dequantized(self.packed, dtype)
        return values[: self.height * self.width].view(self.height, self.width)


Matrix = Union[PackedMatrix, Tensor]
Fetch = Callable[[], Matrix]


def floats_of(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    return matrix.to(dtype) if isinstance(matrix, Tensor) else matrix.dequantized(dtype)


def rows_of(matrix: Matrix, first: int, count: int) -> Matrix:
    """Returns a run of rows. They stay packed if they start with a group."""
    if isinstance(matrix, Tensor):
        return matrix[first : first + count]
    packed, _, width = matrix
    format = packed.format
    start, skipped = divmod(first * width, format.group_size)
    stop, _ = codec.shape_for((first + count) * width, format)
    groups = codec.as_packed("the weight", packed.data[start:stop], format)
    if not skipped:
        return PackedMatrix(groups, count, width)
    return codec.dequantized(groups, torch.float32)[skipped:][: count * width].view(count, width)


def _most_rows(x: Tensor, is_transposed: bool) -> int:
    """Returns the most rows for our kernels, which decode the weights again for every few rows."""
    if not x.is_cpu:
        return FEW_ROWS["cuda"]
    return 32 if working_dtype(x) == torch.float32 and not is_transposed else 16


def _tile_values(x: Tensor) -> int:
    if not x.is_cpu:
        return TILE_VALUES["other"]
    # With many rows in bfloat16, fewer calls of torch gain more than staying in the cache does.
    return TILE_VALUES["cpu"] * (4 if len(x) >= 256 and working_dtype(x) == torch.bfloat16 else 1)


def _shape_of(matrix: Matrix) -> tuple[int, ...]:
    return tuple(matrix.shape) if isinstance(matrix, Tensor) else (matrix.height, matrix.width)


def _tile_memory(count: int, like: Tensor) -> Tensor:
    """Returns room for a tile. On the CPU a thread reuses its own, whose pages stay mapped."""
    if not like.is_cpu:
        return like.new_empty(count)
    size = count * like.element_size()
    if len(getattr(_kept, "tile", ())) < size:
        with torch.inference_mode(False):
            _kept.tile = memory.empty(size, torch.uint8)
    return _kept.tile[:size].view(like.dtype)  # type: ignore[no-any-return]


def _tiles(matrix: Matrix, values: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields runs of rows with about that many values, as floats in the same memory."""
    height, width = _shape_of(matrix)
    group_size = 1 if isinstance(matrix, Tensor) else matrix.packed.format.group_size
    period = group_size // math.gcd(group_size, width)  # rows, until one starts with a group
    step = period * max(1, values // (period * width))
    floats = _tile_memory(min(step * width, height * width + group_size), like)
    for first in range(0, height, step):
        rows = slice(first, min(first + step, height))
        tile = floats[: (rows.stop - first) * width].view(-1, width)
        if isinstance(matrix, Tensor):
            tile.copy_(matrix[rows])
        else:
            groups = matrix.packed.groups(
                first * width // group_size, (first + step) * width // group_size
            )
            codec.dequantize(groups, floats[: groups.size])
        yield rows, tile


def _by_tiles(x: Tensor, matrix: Matrix, is_transposed: bool) -> Tensor:
    """Dequantizes or widens the weights a tile at a time, and multiplies each tile with torch."""
    (height, width), work = _shape_of(matrix), x.to(working_dtype(x))
    if x.is_cpu and height * width >= 1 << 16:  # Beside such a matmul, the check costs nothing.
        memory.give_back_if_grown()
    out = None
    for rows, tile in _tiles(matrix, _tile_values(x), work):
        if len(tile) == height:
            return (work @ (tile if is_transposed else tile.t())).to(x.dtype)
        if not is_transposed:
            out = x.new_empty((len(x), height)) if out is None else out
            out[:, rows] = work @ tile.t()
        elif out is None:
            out = (work[:, rows] @ tile).float()
        elif out.dtype == work.dtype:
            out.addmm_(work[:, rows], tile)
        else:
            out += work[:, rows] @ tile
    return x.new_zeros((len(x), width * is_transposed)) if out is None else out.to(x.dtype)


def _is_autocasting(x: Tensor) -> bool:
    return torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type)


def _matmul(x: Tensor, matrix: Matrix, is_transposed: bool) -> Tensor:
    if isinstance(matrix, Tensor):
        check_if_dense("the input or the weight", (x, matrix))
        if working_dtype(x) != x.dtype and x.numel() and not _is_autocasting(x):
            out = _by_tiles(x.reshape(-1, x.shape[-1]), matrix, is_transposed)
            return out.view(*x.shape[:-1], -1)
        return x @ (matrix if is_transposed else matrix.t()).to(x.dtype)
    packed, height, width = matrix
    inputs, outputs = (height, width) if is_transposed else (width, height)
    check_dense("the input", x)
    device, shape = x.device, x.shape
    if device != packed.data.device or not shape or shape[-1] != inputs:
        raise ValueError(
            f"The input has shape {tuple(shape)} and is on {device}, but the weight takes "
            f"rows of {inputs} values and is on {packed.data.device}. Make the two agree."
        )
    if not (size := x.numel()) or not outputs:
        return x.new_zeros((*shape[:-1], outputs))
    is_few = size // inputs <= _most_rows(x, is_transposed)
    if is_few and width % QUAD == 0 and executor.is_supported(device):
        return multiply(x, packed.as_matrix(height, width), outputs, x.dtype, is_transposed)
    with torch.autocast(device.type, enabled=False) if _is_autocasting(x) else nullcontext():
        out = _by_tiles(x.reshape(-1, inputs), matrix, is_transposed)
    return out.view(*shape[:-1], outputs)


def _grouped(x: Tensor, matrix: Matrix, is_transposed: bool, counts: Sequence[int]) -> Tensor:
    if not counts:
        return _matmul(x, matrix, is_transposed)
    height = _shape_of(matrix)[0] // len(counts)
    return torch.cat(
        [
            _matmul(part, rows_of(matrix, expert * height, height), is_transposed)
            for expert, part in enumerate(torch.split(x, [*counts]))
            if len(part) or not expert
        ]
    )


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, fetch: Fetch, is_transposed: bool, counts: Sequence[int]
    ) -> Tensor:
        context.backward_arguments = fetch, not is_transposed, counts
        # A view could not be changed in place.
        return _grouped(x, fetch(), is_transposed, counts).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return matmul(gradient, *context.backward_arguments), None, None, None


def matmul(
    x: Tensor, fetch: Fetch, is_transposed: bool = False, counts: Sequence[int] = ()
) -> Tensor:
    """Returns F.linear(x, fetch()), or x @ fetch() if transposed.

    With `counts`, the matrix is a stack of experts, and each takes that many rows of x in turn.
    """
    if _is_autocasting(x):
        check_if_dense("the input", [x])
        x = x.to(torch.get_autocast_dtype(x.device.type))
    if x.requires_grad and torch.is_grad_enabled():
        result: Tensor = _Matmul.apply(x, fetch, is_transposed, counts)
        return result
    return _grouped(x, fetch(), is_transposed, counts)
