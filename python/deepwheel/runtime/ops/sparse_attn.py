"""DeepSpeed's sparse_attn op: block-sparse matmul, softmax and attention."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..native.tensors import (
    broadcast,
    check_beside,
    check_dense,
    check_shape,
    check_writable,
    with_memory,
)
from ..tiled import sparse
from ..tiled.layouts import Layout

_MODES = ("sdd", "dsd", "dds")


def _in_four_dimensions(name: str, x: Tensor) -> Tensor:
    if not 2 <= with_memory(name, x).dim() <= 4:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have 2 to 4 dimensions.")
    return x[(None,) * (4 - x.dim())]


def _autocast(*tensors: Tensor) -> list[Tensor]:
    """Casts as autocast would for a matmul."""
    if not (first := tensors[0]).numel():
        return [*tensors]
    corner = first.detach()[(slice(1),) * first.dim()].reshape(1, 1)
    dtype = (corner @ corner).dtype
    return [each.to(dtype) if torch._C._is_any_autocast_enabled() else each for each in tensors]


class MatMul:
    """A block-sparse matmul. The letters of `mode` say which of the result, a and b is sparse."""

    def __init__(
        self,
        layout: Tensor,
        block: int,
        mode: str,
        trans_a: bool = False,
        trans_b: bool = False,
        bench: bool = False,
    ) -> None:
        if mode not in _MODES:
            raise NotImplementedError(f"mode is {mode!r}, but must be one of {', '.join(_MODES)}.")
        _refuse_timing(bench)
        self.layout, self.block, self.mode = layout, block, mode
        self.trans_a, self.trans_b, self._layout = trans_a, trans_b, Layout(layout, block)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        check_dense("a", a)
        check_beside("b", b, a)
        a, b = _autocast(a, b)
        if a.dtype != b.dtype:
            raise ValueError(f"a is {a.dtype}, but b is {b.dtype}. Give them one type.")
        dimensions = max(a.dim(), b.dim())
        a, b = _in_four_dimensions("a", a), _in_four_dimensions("b", b)
        out = self._multiply(a.mT if self.trans_a else a, b.mT if self.trans_b else b)
        for _ in range(4 - dimensions):
            out = out.squeeze(0)
        return out

    def _multiply(self, a: Tensor, b: Tensor) -> Tensor:
        layout, block, batch = self._layout, self.block, len(b) if len(a) == 1 else len(a)

        def dense(name: str, x: Tensor, blocks: int, size: int) -> Tensor:
            if x.shape[2:] != (blocks * block, size):
                raise ValueError(
                    f"{name} does not fit the layout and the other matrix, which need "
                    f"{blocks * block} by {size} values, or their transpose. It has {x.shape[2:]}."
                )
            return broadcast(name, x, (batch, layout.heads, *x.shape[2:]))

        if self.mode == "sdd":
            size = a.shape[-1]
            a, b = dense("a", a, layout.rows, size), dense("b", b.mT, layout.columns, size)
            return sparse.sampled_product(layout, a, b)
        # dense @ sparse is the transpose of sparse.mT @ dense.mT.
        is_first = self.mode == "dsd"
        (name, blocks), other = (("a", a), ("b", b)) if is_first else (("b", b.mT), ("a", a.mT))
        if self.trans_a if is_first else not self.trans_b:
            layout = layout.transposed
        check_shape(name, blocks, len(blocks), layout.count, block, block)
        blocks = broadcast(name, blocks, (batch, *blocks.shape[1:]))
        out = sparse.product(layout, blocks, dense(*other, layout.columns, other[1].shape[-1]))
        return out if is_first else out.mT.contiguous()


def _refuse_timing(bench: bool) -> None:
    if bench:
        raise ValueError("bench=True is not supported. Time the call with torch's profiler.")


def _as_bias(name: str, mask: Tensor, mode: str) -> Tensor:
    if mode not in ("add", "mul"):
        raise ValueError(f"{name}_mode is {mode!r}, but must be 'add' or 'mul'.")
    with_memory(name, mask)
    if mode == "add":
        return mask if mask.is_floating_point() else mask.float()
    return torch.zeros_like(mask, dtype=torch.float32).masked_fill_(mask == 0, -math.inf)


def biases_of(
    layout: Layout,
    like: Tensor,
    rpe: Tensor | None,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    key_padding_mask_mode: str,
    attn_mask_mode: str,
) -> list[Tensor]:
    """Returns what is added to the scaled scores, in the sparse form."""
    biases = {} if rpe is None else {"rpe": _in_four_dimensions("rpe", rpe)}
    if (mask := key_padding_mask) is not None:
        mask = _as_bias("key_padding_mask", mask, key_padding_mask_mode)
        biases["key_padding_mask"] = mask.reshape(-1, 1, 1, mask.shape[-1])
    if (mask := attn_mask) is not None:
        mask = _as_bias("attn_mask", mask, attn_mask_mode)
        biases["attn_mask"] = _in_four_dimensions("attn_mask", mask)
    height, width = layout.rows * layout.block, layout.columns * layout.block
    for name, each in biases.items():
        check_beside(name, each, like)
        broadcast(name, each, (len(like), layout.heads, height, width))
    return [layout.sparse_form(each.expand(-1, -1, -1, width)) for each in biases.values()]


class Softmax:
    """The softmax of each row of a block-sparse tensor, in place."""

    def __init__(self, layout: Tensor, block: int, bench: bool = False) -> None:
        _refuse_timing(bench)
        self.layout, self.block, self._layout = layout, block, Layout(layout, block)

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        check_dense("x", x)
        check_shape("x", x, len(x), self._layout.count, self.block, self.block)
        check_writable("x", x)
        if x.is_leaf and x.requires_grad and torch.is_grad_enabled():
            raise ValueError("x is a leaf that needs a gradient, and would be changed. Clone it.")
        masks = key_padding_mask, attn_mask, key_padding_mask_mode, attn_mask_mode
        return sparse.softmax_(self._layout, x, scale, biases_of(self._layout, x, rpe, *masks))


def attention(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, biases: list[Tensor]
) -> Tensor:
    """Returns attention over the layout's blocks, for [batch, heads, length, size]."""
    for name, each in {"query": query, "key": key, "value": value}.items():
        check_beside(name, each, query)
        check_shape(name, each, len(query), layout.heads, layout.rows * layout.block, key.shape[-1])
    query, key, value = _autocast(query, key, value)
    return sparse.attention(layout, query, key, value, biases)
