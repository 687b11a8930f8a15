"""Self-attention on a fused QKV tensor, forward and backward."""

from __future__ import annotations

import torch
from torch import Tensor

from ..native.abi import Function
from ..native.backward import backward_rows
from ..native.matmul import by_torch
from ..native.rowwise import Dropout, Term, map_rows

Kept = dict[str, Tensor]


def _split(qkv: Tensor, heads: int) -> Tensor:
    """Views [batch, length, 3 * width] as [3, batch, heads, length, size]."""
    return qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # type: ignore[no-any-return, no-untyped-call]


def _dropped(probs: Tensor, dropout: Dropout) -> Tensor:
    return map_rows([Term("the attention", probs)], dropout=dropout) if dropout.ratio else probs


def _merge_heads(context: Tensor) -> Tensor:
    return context.transpose(1, 2).flatten(2)


def without_gradient(qkv: Tensor, bias: Tensor, mask: Tensor | None, heads: int) -> Tensor:
    """Runs torch's fused attention, with no dropout. It adds the bias to `qkv` in place."""
    map_rows([Term("qkv", qkv), Term("attn_qkvb", bias)], out=qkv)
    query, key, value = _split(qkv, heads)
    if mask is not None:
        mask = mask.detach().expand(-1, -1, -1, key.shape[-2]).contiguous()
    return _merge_heads(torch.nn.functional.scaled_dot_product_attention(query, key, value, mask))


def forward(
    qkv: Tensor, bias: Tensor, mask: Tensor | None, heads: int, dropout: Dropout, keeps_less: bool
) -> tuple[Tensor, Kept]:
    """Returns the attention output, and the tensors that backward needs.

    torch's fused attention cannot be given a dropout seed, so the matmuls and softmax run
    separately. With `keeps_less`, backward recomputes the softmax probabilities after dropout.
    """
    batch, length, _ = qkv.shape
    by_head = qkv.new_empty((3, batch, heads, length, bias.numel() // (3 * heads)))
    for out, part, its_bias in zip(by_head, _split(qkv, heads), bias.view(3, heads, 1, -1)):
        map_rows([Term("qkv", part), Term("attn_qkvb", its_bias)], out=out)
    query, key, value = by_head
    probs = by_torch(query, key.mT, query.shape[-1] ** -0.5)
    added = [] if mask is None else [Term("attention_mask", mask)]
    map_rows([Term("the scores", probs), *added], Function.SOFTMAX, out=probs)
    dropped = _dropped(probs, dropout)
    kept = {"by_head": by_head, "probs": probs, **({} if keeps_less else {"dropped": dropped})}
    return _merge_heads(by_torch(dropped, value)), kept


def backward(
    gradient: Tensor, kept: Kept, dropout: Dropout, mask_shape: torch.Size | None
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of qkv, and that of the mask if its shape is given."""
    (query, key, value), probs, dropped = kept["by_head"], kept["probs"], kept.get("dropped")
    batch, heads, length, size = query.shape
    of_context = gradient.view(batch, length, heads, size).transpose(1, 2).contiguous()
    of_qkv = gradient.new_empty((batch, length, 3 * heads * size))
    of_query, of_key, of_value = _split(of_qkv, heads)
    dropped = _dropped(probs, dropout) if dropped is None else dropped
    of_value.copy_(by_torch(dropped.mT, of_context))
    del dropped
    of_scores = by_torch(of_context, value.mT)
    backward_rows(of_scores, Function.SOFTMAX, probs, dropout=dropout, in_place=True)
    of_query.copy_(by_torch(of_scores, key, size**-0.5))
    of_key.copy_(by_torch(of_scores.mT, query, size**-0.5))
    return of_qkv, None if mask_shape is None else of_scores.sum_to_size(mask_shape)
