"""Softmax and attention for DeepSpeed's inference layers, which leave the KV cache to the op."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ...native import abi, attention, matmul
from ...native.abi import Function
from ...native.attention import Heads, KVCache, Tokens
from ...native.executor import gpu_of
from ...native.matmul import by_torch
from ...native.rowwise import Term, map_rows
from ...native.tensors import (
    broadcast,
    check_beside,
    check_dense,
    check_if_dense,
    check_shape,
    with_memory,
)
from .pointwise import is_absent
from .reshaping import split_heads
from .rope import apply_rope


class _Caches(threading.local):
    """This thread's KV caches by layer: each one's last, and any that follow() gave it."""

    def __init__(self) -> None:
        self.last: dict[int, KVCache] = {}
        self.given: dict[int, KVCache | None] = {}


_caches = _Caches()


def follow(layer: int, past: Sequence[Tensor] | None) -> None:
    """Makes this layer's next call continue from the KV cache `past`, not from its last one."""
    _caches.given[layer] = (past[0], past[1]) if past else None


def forget() -> None:
    """Drops all of this thread's KV caches."""
    _caches.last.clear()
    _caches.given.clear()


def allocate_workspace(*sizes: object) -> None:
    """Drops each layer's last KV cache. It reserves nothing, since caches grow as needed."""
    _caches.last.clear()


def retake_workspace() -> bool:
    return True


def repeat_kv_cache(batch: int, repeats: int) -> list[Tensor]:
    last = _caches.last
    if repeats < 1 or not last or any(len(keys) != batch for keys, _ in last.values()):
        raise ValueError(f"There is no cache of {batch} sequences to repeat {repeats} times.")
    check_if_dense("the cache", [each for pair in last.values() for each in pair])
    for layer, (keys, values) in last.items():
        last[layer] = keys.repeat_interleave(repeats, 0), values.repeat_interleave(repeats, 0)
    return [tensor for layer in sorted(last) for tensor in last[layer]]


def _additive(keep: Tensor) -> Tensor:
    return torch.where(keep, 0.0, -torch.inf).float()


def _biases(
    first: Tensor,
    shape: Sequence[int],
    mask: Tensor,
    alibi: Tensor | None,
    causal: bool,
    window: int | None,
) -> list[Term]:
    """Returns the terms to add to the attention scores: the mask, ALiBi and causal or local mask.

    `shape` is that of the scores: [batch, heads, new tokens, all tokens].
    """
    terms = []
    if not is_absent(mask):
        check_beside("attn_mask", mask, first, also=torch.bool)
        mask = (
            mask[:, None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
        )
        terms.append(Term("attn_mask", _additive(mask) if mask.dtype == torch.bool else mask))
    if alibi is not None:
        terms.append(Term("alibi", alibi))
    if causal or window is not None:
        positions = torch.arange(shape[3], device=first.device)
        ages = torch.arange(shape[3] - shape[2], shape[3], device=first.device)[:, None] - positions
        keep = ages < (shape[3] if window is None else window)
        terms.append(Term("the window", _additive(keep & (ages >= 0) if causal else keep)))
    for name, tensor, _ in terms:
        broadcast(name, tensor, shape)
    return terms


def _alibi(
    alibi: Tensor, first: Tensor, shape: Sequence[int], offset: int, ranks: int
) -> Tensor | None:
    if is_absent(alibi):
        return None
    check_beside("alibi", alibi, first)
    batch, heads, _, total = shape
    if alibi.numel() != batch * heads * ranks * total or not 0 <= offset <= heads * (ranks - 1):
        raise ValueError(
            f"alibi has shape {tuple(alibi.shape)}, but must be ({batch * heads * ranks}, 1, "
            f"{total}), and hold {heads} heads from head {offset}."
        )
    return alibi.reshape(batch, heads * ranks, 1, total)[:, offset : offset + heads]


def softmax(
    scores: Tensor,
    mask: Tensor,
    alibi: Tensor,
    triangular: bool,
    recompute: bool,
    is_local: bool,
    window: int,
    async_op: bool,
    scale: float,
    head_offset: int,
    mp_size: int,
) -> Tensor:
    check_dense("attn_scores", scores)
    if scores.dim() != 4:
        raise ValueError(
            f"attn_scores has shape {tuple(scores.shape)}, but must be "
            "[batch, heads, queries, keys]."
        )
    slopes = _alibi(alibi, scores, scores.shape, head_offset, mp_size)
    biases = _biases(scores, scores.shape, mask, slopes, triangular, window if is_local else None)
    return map_rows([Term("attn_scores", scores, scale), *biases], Function.SOFTMAX, out=scores)


def _past(layer: int, length: int, mask: Tensor) -> KVCache | None:
    """Returns the KV cache that this call continues, or None for a new prompt.

    A cache given to follow() comes before the layer's last one. A mask that covers only the new
    tokens means a new prompt. With no mask and no given cache, so does more than one token.
    """
    covered = None if is_absent(mask) else mask.shape[-1]
    if layer in _caches.given:
        pair = _caches.given.pop(layer)
    else:
        pair = _caches.last.get(layer) if covered or length == 1 else None
    return None if covered == length else pair


def _attend_in_torch(
    split: Sequence[Tensor], heads: Heads, tokens: Tokens, pair: KVCache | None
) -> tuple[Tensor, KVCache]:
    queries, keys, values = split
    if pair:
        keys, values = torch.cat((pair[0], keys), 2), torch.cat((pair[1], values), 2)
    group = heads.queries // heads.keys
    spread = [each.repeat_interleave(group, 1) if group > 1 else each for each in (keys, values)]
    context = torch.nn.functional.scaled_dot_product_attention(
        queries,
        spread[0],
        spread[1],
        attn_mask=None if tokens.mask is None else tokens.mask.to(queries.dtype),
        is_causal=tokens.is_causal,
        scale=heads.scale,
    )
    return context.transpose(1, 2).flatten(2), (keys.contiguous(), values.contiguous())


@torch.no_grad()
def softmax_context(
    qkv: Tensor,
    mask: Tensor,
    rotary_dim: int,
    rotate_half: bool,
    rotate_every_two: bool,
    query_heads: int,
    key_heads: int,
    norm_factor: float,
    triangular: bool,
    is_local: bool,
    window: int,
    no_masking: bool,
    layer: int,
    layer_count: int,
    alibi: Tensor,
    rope_theta: float,
    is_prompt: bool | None = None,
    token_idx: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    """Runs RoPE and attention on fused QKV, and extends the layer's KV cache.

    Returns the attention output, and the cache's keys and values.
    """
    check_dense("query_key_value", qkv)
    gpu_of(qkv.device, "query_key_value")
    key_heads = key_heads if key_heads > 0 else query_heads
    is_rotary = rotary_dim > 0 and (rotate_half or rotate_every_two)
    qkv = qkv.clone() if is_rotary else qkv
    by_heads = split_heads("query_key_value", qkv, query_heads + 2 * key_heads)
    if query_heads < 1 or query_heads % key_heads:
        raise ValueError(f"{key_heads} heads of keys do not divide {query_heads} of queries.")
    batch, _, length, size = by_heads.shape
    heads = Heads(query_heads, key_heads, size, norm_factor**2)

    pair = _past(layer, length, mask)
    past = pair[0].shape[-2] if pair else 0
    for each in pair or ():
        check_beside("the cache", each, qkv)
        check_shape("The cache that these tokens continue", each, batch, key_heads, past, size)
    if pair:
        pair = pair[0].to(qkv.dtype), pair[1].to(qkv.dtype)
    if is_rotary:
        counted = past + torch.arange(length, device=qkv.device)[None]
        positions = counted if position_ids is None else with_memory("position_ids", position_ids)
        apply_rope(by_heads[:, :-key_heads], positions, rotary_dim, rotate_half, rope_theta)

    shape = batch, query_heads, length, past + length
    is_ours = 0 < batch * length <= matmul.FEW_ROWS[qkv.device.type] and size <= abi.MAX_HEAD_SIZE
    slopes = _alibi(alibi, qkv, shape, 0, 1)
    # torch's attention takes a mask or is_causal, not both, and is_causal assumes no past tokens.
    has_own_triangle = is_ours or (is_absent(mask) and slopes is None and not is_local and not past)
    biases = _biases(
        qkv, shape, mask, slopes, triangular and not has_own_triangle, window if is_local else None
    )
    bias = sum(term.tensor.float() for term in biases).expand(shape) if biases else None  # type: ignore[union-attr]
    tokens = Tokens(batch, length, past, triangular and has_own_triangle, bias)
    if is_ours:
        context, pair = attention.attend(qkv, heads, tokens, pair)
    else:
        split = torch.split(by_heads, [query_heads, key_heads, key_heads], 1)
        context, pair = _attend_in_torch(split, heads, tokens, pair)
    _caches.last[layer] = pair
    return [context, *pair]


@torch.no_grad()
def attend_without_cache(
    query: Tensor,
    keys: Tensor,
    new_key: Tensor,
    mask: Tensor,
    values: Tensor,
    new_value: Tensor,
    heads: int,
    scale: float,
    merging: bool,
    triangular: bool,
    is_local: bool,
    window: int,
    no_masking: bool,
) -> list[Tensor]:
    """Runs attention on the given keys and values, and keeps no KV cache.

    The query, keys and values have the shape [batch, tokens, width], but lie in memory head by
    head. Each head's keys are transposed.
    """
    batch, _, total, size = split_heads("prev_value", values, heads).shape
    check_beside("query", query, values)
    check_beside("prev_key", keys, values)
    scores = by_torch(
        query.reshape(batch, heads, -1, size), keys.reshape(batch, heads, size, total)
    )
    biases = _biases(
        scores,
        scores.shape,
        mask,
        None,
        triangular and is_absent(new_value),
        window if is_local else None,
    )
    map_rows([Term("query", scores, scale), *biases], Function.SOFTMAX, out=scores)
    return [by_torch(scores, values.reshape(batch, heads, total, size)), keys, values]
