"""DeepSpeed's evoformer_attn op: attention with a mask for each row and a pair bias for each head.

Backward computes each tile's softmax again, so `lse` and `delta` are not used.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..native.tensors import check_beside, check_shape
from ..tiled import tile
from ..tiled.tile import Tile, dense_floats


class _Place(NamedTuple):
    """Where a tile lies."""

    batch: int
    rows: slice
    heads: slice
    queries: slice

    def of_keys(self, x: Tensor) -> Tensor:
        """Views the tile's part of [batch, rows, length, heads, size], with the heads first."""
        return x[self.batch, self.rows, :, self.heads].transpose(1, 2)

    def of_queries(self, x: Tensor) -> Tensor:
        return self.of_keys(x)[:, :, self.queries]

    def of_mask(self, mask: Tensor) -> Tensor:
        return mask[self.batch, self.rows]

    def of_pair_bias(self, bias: Tensor) -> Tensor:
        return bias[self.batch, :, self.heads, self.queries]


def _places(query: Tensor) -> Iterator[_Place]:
    batch, rows, length, heads, _ = query.shape
    room, runs = tile.TILE_VALUES[query.device.type] // length, []
    # The rows share the pair bias, so a tile takes more of them before it takes more heads.
    for count in (length, rows, heads):
        step = max(1, min(count, room))
        runs.append([slice(first, first + step) for first in range(0, count, step)])
        room //= step
    for each, its_heads, its_rows, queries in itertools.product(range(batch), *reversed(runs)):
        yield _Place(each, its_rows, its_heads, queries)


def _tiles(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pair_bias: Tensor
) -> Iterator[tuple[_Place, Tile]]:
    for place in _places(q) if q.numel() else ():
        biases = [place.of_mask(mask)] if mask.numel() else []
        biases += [place.of_pair_bias(pair_bias)] if pair_bias.numel() else []
        parts = place.of_queries(q), place.of_keys(k), place.of_keys(v)
        query, key, value = map(dense_floats, parts)
        yield place, Tile(query, key, value, biases)


def _checked(q: Tensor, bias1: Tensor, bias2: Tensor, **like_q: Tensor) -> list[Tensor]:
    """Checks the tensors, and returns `like_q` as views of five dimensions."""
    for name, each in {"Q": q, **like_q}.items():
        check_beside(name, each, q)
        check_shape(name, each, *q.shape)
    if not 3 <= q.dim() <= 5:
        raise ValueError(f"Q has shape {tuple(q.shape)}. It must be [B, N, L, heads, size].")
    batch, rows, length, heads, _ = shape = (1, 1, *q.shape)[-5:]
    shapes = (batch, rows, 1, 1, length), (batch, 1, heads, length, length)
    for name, each, wanted in zip(("bias1", "bias2"), (bias1, bias2), shapes):
        if each.numel():
            check_beside(name, each, q)
            check_shape(name, each, *wanted)
    return [each.view(shape) for each in (q, *like_q.values())]


@torch.no_grad()
def attention(
    q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor, o: Tensor, lse: Tensor
) -> None:
    """Fills `o`. A bias that is absent has no values."""
    q, k, v, o = _checked(q, bias1, bias2, K=k, V=v, O=o)
    with tile.without_autocast(q):
        for place, each in _tiles(q, k, v, bias1, bias2):
            place.of_queries(o).copy_(each.forward())


@torch.no_grad()
def attention_bwd(
    of_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    delta: Tensor,
    bias1: Tensor,
    bias2: Tensor,
    of_q: Tensor,
    of_k: Tensor,
    of_v: Tensor,
    of_bias1: Tensor,
    of_bias2: Tensor,
) -> None:
    """Fills the gradients of q, k and v, and adds to those of the biases that have values."""
    q, k, v, of_o = _checked(q, bias1, bias2, K=k, V=v, dO=of_o)
    _, of_q, of_k, of_v = _checked(of_q, of_bias1, of_bias2, dQ=of_q, dK=of_k, dV=of_v)
    check_shape("dQ", of_q, *q.shape)
    with tile.without_autocast(q):
        for place, each in _tiles(q, k, v, bias1, bias2):
            of = each.backward(dense_floats(place.of_queries(of_o)))
            place.of_queries(of_q).copy_(of.query)
            if place.queries.start == 0:
                sums = of.key, of.value
            else:
                sums = sums[0].add_(of.key), sums[1].add_(of.value)
            if place.queries.stop >= q.shape[2]:
                place.of_keys(of_k).copy_(sums[0])
                place.of_keys(of_v).copy_(sums[1])
            if of_bias1.numel():
                place.of_mask(of_bias1).add_(of.scores.sum((1, 2), keepdim=True))
            if of_bias2.numel():
                place.of_pair_bias(of_bias2).add_(of.scores.sum(0, keepdim=True))
