"""Block-sparse matmuls, softmax and attention, against dense ones in float64."""

import itertools
import math
import random

import pytest
import torch
from _deepwheel import ops
from _deepwheel.tiled import tile
from _deepwheel.tiled.layouts import Layout

from ..support.releases import needs_release
from .test_evoformer import assert_close_in_its_type

OP = ops.load("sparse_attn")
BLOCK = 4


@pytest.fixture(autouse=True, params=[60, 1 << 20], ids=["small tiles", "one tile"])
def _tile_size(request, monkeypatch):
    monkeypatch.setattr(tile, "TILE_VALUES", dict.fromkeys(tile.TILE_VALUES, request.param))


def layout_of(rows, columns):
    """Has rows that are alike, an empty row and an empty column."""
    layout = (torch.rand(2, rows, columns, device="cpu") < 0.6).long()
    layout[0, 2], layout[1, 1], layout[1, :, 0] = layout[0, 0], 0, 0
    return layout


def places(layout):
    return [
        (head, slice(BLOCK * row, BLOCK * (row + 1)), slice(BLOCK * column, BLOCK * (column + 1)))
        for head, row, column in layout.nonzero().tolist()
    ]


def to_sparse(dense, layout):
    return torch.stack([dense[(slice(None), *place)] for place in places(layout)], dim=1)


def to_dense(sparse, layout, fill=0.0):
    heads, rows, columns = layout.shape
    dense = torch.full((len(sparse), heads, rows * BLOCK, columns * BLOCK), fill).double()
    for number, place in enumerate(places(layout)):
        dense[(slice(None), *place)] = sparse[:, number]
    return dense


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def compare(actual, expected, trained):
    assert actual.dtype == trained[0].dtype
    assert_close_in_its_type(actual, expected)
    upstream = torch.randn_like(actual)
    gradients = torch.autograd.grad(actual, trained, upstream)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, trained, upstream.double())):
        # A gradient may pass through two roundings.
        tolerance = 3 * max(torch.finfo(ours.dtype).eps, 1e-6) * theirs.abs().max()
        assert (ours - theirs).abs().max() <= tolerance


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_every_matmul(device, mode, dtype):
    layout = layout_of(3, 4)
    sparse_shape = 2, int(layout.sum()), BLOCK, BLOCK
    for trans_a, trans_b in itertools.product((False, True), repeat=2):
        inner = 16 if (mode == "dsd" and not trans_a) or (mode == "dds" and trans_b) else 12
        sizes = {"sdd": (12, 5, 16), "dsd": (0, inner, 7), "dds": (7, inner, 0)}[mode]
        a_shape = (2, 2, *sizes[:2][:: -1 if trans_a else 1])
        b_shape = (2, 2, *sizes[1:][:: -1 if trans_b else 1])
        a = leaf(*(sparse_shape if mode == "dsd" else a_shape), dtype=dtype)
        b = leaf(*(sparse_shape if mode == "dds" else b_shape), dtype=dtype)
        left = to_dense(a, layout) if mode == "dsd" else a.double()
        right = to_dense(b, layout) if mode == "dds" else b.double()
        expected = (left.mT if trans_a else left) @ (right.mT if trans_b else right)
        actual = OP.MatMul(layout, BLOCK, mode, trans_a, trans_b)(a, b)
        compare(actual, to_sparse(expected, layout) if mode == "sdd" else expected, (a, b))


def test_a_matmul_of_fewer_dimensions_and_under_autocast(device):
    a, b, multiply = leaf(8, 3), leaf(3, 4), OP.MatMul(torch.ones(2, 1), BLOCK, "sdd")
    compare(multiply(a, b), (a.double() @ b.double()).view(2, 4, 4), (a, b))
    with torch.autocast(a.device.type, torch.bfloat16):
        assert multiply(a, b.bfloat16()).dtype == torch.bfloat16


def masks(seed, length, dtype):
    """Returns some of the masks as keywords, their sum as a bias, and those that are trained."""
    chance, given, trained = random.Random(seed), {}, []
    bias = torch.zeros(2, 2, length, length, dtype=torch.float64)
    if chance.random() < 0.6:
        given["rpe"] = leaf(chance.choice([1, 2]), 2, length, length, dtype=dtype)
        bias, trained = bias + given["rpe"], [given["rpe"]]
    for name, shape in (("key_padding_mask", (2, 1, 1)), ("attn_mask", (length,))):
        mask, mode = leaf(*shape, length, dtype=dtype), chance.choice(["add", "mul", None])
        if mode == "mul":
            mask = (mask > -0.5).to(dtype)
            bias = bias.masked_fill(mask == 0, -math.inf)
        elif mode == "add":
            bias, trained = bias + mask, [*trained, mask]
        given.update({name: mask.squeeze() if mode else None, f"{name}_mode": mode or "add"})
    return {"rpe": None, **given}, bias, trained


def softmax(scores):
    is_empty = scores.isinf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1) * ~is_empty


@pytest.mark.parametrize("seed", range(6))
def test_softmax_in_place(place, seed):
    dtype, layout = (torch.float32, torch.float16, torch.bfloat16)[seed % 3], layout_of(3, 3)
    x = leaf(2, int(layout.sum()), BLOCK, BLOCK, dtype=dtype)
    given, bias, trained = masks(seed, 12, dtype)
    actual = OP.Softmax(layout, BLOCK)(scores := x.clone(), 0.7, **given)
    assert actual is scores
    expected = softmax(0.7 * to_dense(x, layout, -math.inf) + bias)
    compare(actual, to_sparse(expected, layout), (x, *trained))


def test_a_retained_gradient_is_that_of_the_scores(place):
    (scores := (x := leaf(1, 1, BLOCK, BLOCK)).clone()).retain_grad()
    OP.Softmax(torch.ones(1, 1, 1), BLOCK)(scores).square().sum().backward()
    assert torch.equal(scores.grad, x.grad)


def dense_attention(layout, q, k, v, bias=0):
    allowed = to_dense(torch.zeros(1, int(layout.sum()), BLOCK, BLOCK), layout, -math.inf)
    return softmax(q.double() @ k.double().mT / q.shape[-1] ** 0.5 + allowed + bias) @ v.double()


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.by_system), *range(1, 9)])
def test_attention(place, seed):
    dtype, layout = (torch.float32, torch.float16, torch.bfloat16)[seed % 3], layout_of(4, 4)
    qkv = leaf(3, 2, 16, 2, 5, dtype=dtype)
    q, k, v = qkv.transpose(2, 3)
    given, bias, trained = masks(seed, 16, dtype)
    ours = Layout(layout, BLOCK)
    actual = OP.attention(ours, q, k, v, OP.biases_of(ours, q, **given))
    compare(actual, dense_attention(layout, q, k, v, bias), (qkv, *trained))


@pytest.mark.by_release
@needs_release("<0.19.7")
def test_each_layer_follows_its_own_layout(place):
    from deepspeed.ops import sparse_attention as stock

    q, k, v = qkv = leaf(3, 2, 2, 24, 8)
    kinds = stock.FixedSparsityConfig, stock.BigBirdSparsityConfig, stock.BigBirdSparsityConfig
    layers = [stock.SparseSelfAttention(kind(2, BLOCK), max_seq_length=32) for kind in kinds]
    for layer in layers * 2:
        layout = layer.master_layout[:, :6, :6].cpu()
        compare(layer(q, k, v), expected := dense_attention(layout, q, k, v), (qkv,))
        scores, mix, normalize = layer.get_ops(2, 24)
        assert_close_in_its_type(mix(normalize(scores(q, k), 8**-0.5), v), expected)
        layer.load_state_dict({"master_layout": layout_of(8, 8)})
        q, k, v = qkv
    with pytest.raises(ValueError, match="Raise max_seq_length from 32"):
        layers[0](*torch.ones(3, 1, 2, 36, 8))
    with pytest.raises(ValueError, match="3 heads, but num_heads is 2"):
        layers[0](*torch.ones(3, 1, 3, 24, 8))


def test_wrong_input_is_named():
    layout, x = torch.ones(1, 2, 2), torch.ones(1, 4, BLOCK, BLOCK)
    for call, message in [
        (lambda: OP.MatMul(layout, BLOCK, "dsd")(x, torch.ones(1, 1, 9, 3)), "b does not fit"),
        (lambda: OP.MatMul(layout, BLOCK, "dsd")(x[:, :3], torch.ones(8, 3)), "a has shape"),
        (lambda: OP.MatMul(layout, BLOCK, "dsd")(x, torch.ones(8, 3).half()), "one type"),
        (lambda: OP.Softmax(layout, BLOCK)(x, attn_mask=torch.ones(8, 7)), "attn_mask has shape"),
        (lambda: OP.Softmax(layout, BLOCK)(x, 1, None, x, None, "Add "), "'add' or 'mul'"),
        (lambda: OP.Softmax(layout, BLOCK)(x.clone().requires_grad_()), "Clone it"),
        (lambda: OP.Softmax(torch.ones(4), BLOCK), "layout has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
