"""Block-sparse matmuls, softmax and attention, with their gradients. Callers check the tensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import tile
from .layouts import Bands, Layout
from .tile import Tile


class _SampledProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: Layout, a: Tensor, b: Tensor) -> Tensor:
        context.layout = layout
        context.save_for_backward(a, b)
        out = a.new_empty((len(a), layout.count, layout.block, layout.block))
        a, b = layout.in_blocks(a), layout.in_blocks(b)
        with tile.without_autocast(a):
            for part, bands in layout.tiles(a, a.shape[-1]):
                rows, columns = bands.take(a[part], True), bands.take(b[part], False)
                bands.put_blocks(out[part], rows @ columns.mT)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layout, (a, b), (_, for_a, for_b) = _recall(context)
        return (
            None,
            product(layout, gradient, b) if for_a else None,
            product(layout.transposed, gradient.mT, a) if for_b else None,
        )


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: Layout, sparse: Tensor, dense: Tensor) -> Tensor:
        context.layout, size = layout, dense.shape[-1]
        context.save_for_backward(sparse, dense)
        out = dense.new_zeros((len(dense), layout.heads, layout.rows * layout.block, size))
        dense, sums = layout.in_blocks(dense), layout.in_blocks(out)
        with tile.without_autocast(dense):
            for part, bands in layout.tiles(dense, size):
                values = bands.take_blocks(sparse[part]) @ bands.take(dense[part], False)
                bands.add_to(sums[part], values, True)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layout, (sparse, dense), (_, for_sparse, for_dense) = _recall(context)
        return (
            None,
            sampled_product(layout, gradient, dense) if for_sparse else None,
            product(layout.transposed, sparse.mT, gradient) if for_dense else None,
        )


def _recall(context: Any) -> tuple[Layout, Sequence[Tensor], Sequence[bool]]:
    return context.layout, context.saved_tensors, context.needs_input_grad


def sampled_product(layout: Layout, a: Tensor, b: Tensor) -> Tensor:
    """Returns the set blocks of a @ b.mT."""
    return _SampledProduct.apply(layout, a, b)  # type: ignore[no-any-return]


def product(layout: Layout, sparse: Tensor, dense: Tensor) -> Tensor:
    """Returns sparse @ dense."""
    return _Product.apply(layout, sparse, dense)  # type: ignore[no-any-return]


def _biases_of(bands: Bands, part: slice, biases: Sequence[Tensor]) -> list[Tensor]:
    """A bias with one row for each block is the same for all queries, so one row of it is taken."""
    first_row = bands._replace(blocks=bands.blocks[:, :1])
    return [
        (bands if each.shape[2] == each.shape[3] else first_row).take_blocks(
            each[part] if len(each) > 1 else each
        )
        for each in biases
    ]


def _bias_gradients(
    of_scores: Tensor | None, biases: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    return [
        of_scores.sum_to_size(each.shape) if of_scores is not None and is_wanted else None
        for each, is_wanted in zip(biases, wanted)
    ]


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, layout: Layout, scale: float, *biases: Tensor) -> Tensor:
        context.layout, context.scale, context.scores = layout, scale, weakref.ref(x)
        for part, bands in layout.tiles(x):
            scores = bands.take_blocks(x[part])
            bands.put_blocks(x[part], tile.softmax_(scores, scale, _biases_of(bands, part, biases)))
        context.was_retaining = x.retains_grad
        context.mark_dirty(x)
        context.save_for_backward(x, *biases)
        return x

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layout, (y, *biases), wanted = _recall(context)
        of_scores = torch.empty_like(y)
        for part, bands in layout.tiles(y):
            of_rows, rows = bands.take_blocks(gradient[part]), bands.take_blocks(y[part])
            bands.put_blocks(of_scores[part], tile.softmax_backward_(of_rows, rows))
        of_x = of_scores * context.scale
        # retain_grad() was called on the scores, but torch 2 moves it to what overwrites them.
        if context.was_retaining and (x := context.scores()) is not None:
            x.grad = of_x.clone()
        return of_x, None, None, *_bias_gradients(of_scores, biases, wanted[3:])


def softmax_(layout: Layout, x: Tensor, scale: float, biases: Sequence[Tensor]) -> Tensor:
    """Replaces a sparse tensor by its rows' softmax. The biases are from Layout.sparse_form()."""
    return _Softmax.apply(x, layout, scale, *biases)  # type: ignore[no-any-return]


def _tile_of(bands: Bands, part: slice, tensors: Sequence[Tensor]) -> Tile:
    query, key, value, *biases = tensors
    return Tile(
        query=bands.take(query[part], True),
        key=bands.take(key[part], False),
        value=bands.take(value[part], False),
        biases=_biases_of(bands, part, biases),
    )


def _in_blocks(layout: Layout, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Widens the keys and values once, since many tiles gather each."""
    return [*(layout.in_blocks(tile.dense_floats(each)) for each in tensors[:3]), *tensors[3:]]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layout: Layout, *tensors: Tensor) -> Tensor:
        context.layout, query = layout, tensors[0]
        context.save_for_backward(*tensors)
        out = query.new_zeros(query.shape)
        blocks, sums = _in_blocks(layout, tensors), layout.in_blocks(out)
        with tile.without_autocast(query):
            for part, bands in layout.tiles(query, query.shape[-1]):
                bands.add_to(sums[part], _tile_of(bands, part, blocks).forward(), True)
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layout, tensors, wanted = _recall(context)
        blocks, shape = _in_blocks(layout, tensors), gradient.shape
        gradient, sums = layout.in_blocks(gradient), [*map(torch.zeros_like, blocks[:3])]
        sparse_shape = shape[0], layout.count, layout.block, layout.block
        of_scores = sums[0].new_empty(sparse_shape) if any(wanted[4:]) else None
        with tile.without_autocast(gradient):
            for part, bands in layout.tiles(gradient, shape[-1]):
                of = _tile_of(bands, part, blocks).backward(bands.take(gradient[part], True))
                for total, values, of_rows in zip(sums, of, (True, False, False)):
                    bands.add_to(total[part], values, of_rows)
                if of_scores is not None:
                    bands.put_blocks(of_scores[part], of.scores)
        of_biases = _bias_gradients(of_scores, tensors[3:], wanted[4:])
        return None, *(each.view(shape) for each in sums), *of_biases


def attention(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, biases: Sequence[Tensor]
) -> Tensor:
    """Returns attention over the set blocks. Backward computes the scores again."""
    return _Attention.apply(layout, query, key, value, *biases)  # type: ignore[no-any-return]
