"""What a call of a layer asks for, whichever transformers release makes it."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..native import arguments
from ..native.attention import Heads, Tokens
from ..native.kv_cache import KVCache
from ..native.tensors import DTYPE_CODES, broadcast
from .classes import can_read

_CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")

# Any other argument that is given may change the result, so the plain layer gets the call.
_UNDERSTOOD = {
    *("hidden_states", "attention_mask", "position_ids", "position_embeddings", "use_cache"),
    *("cache_position", "return_dict", "output_hidden_states", "output_attentions"),
    *("num_items_in_batch", "logits_to_keep", *_CACHE_NAMES),
}


@functools.cache
def parameter_names(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


class Call(NamedTuple):
    hidden: Tensor
    cache: Any
    mask: Any
    position_embeddings: Any
    position_ids: Any
    use_cache: bool
    names: tuple[str, ...]

    def result(self, hidden: Tensor, present: object) -> Any:
        # Layers stopped returning tuples when they lost this argument.
        if "output_attentions" not in self.names:
            return hidden
        return (hidden, present) if self.use_cache else (hidden,)

    def continues(self, first: Call) -> bool:
        return (
            self.cache is first.cache
            and self.mask is first.mask
            and self.position_embeddings is first.position_embeddings
            and self.position_ids is first.position_ids
        )


def read_call(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
    names = parameter_names(kind)
    pairs = (*zip(names, args), *kwargs.items())
    given = {name: value for name, value in pairs if value is not None}
    if not given.keys() <= _UNDERSTOOD or given.get("output_attentions"):
        return None
    get = given.get
    if not isinstance(hidden := get("hidden_states"), Tensor):
        return None
    cache = next((given[name] for name in _CACHE_NAMES if name in given), None)
    positions = get("position_embeddings"), get("position_ids")
    return Call(hidden, cache, get("attention_mask"), *positions, bool(get("use_cache")), names)


def check_shapes(call: Call, width: int, heads: Heads, pair: KVCache | None) -> None:
    hidden, mask = call.hidden, call.mask
    if hidden.dim() != 3 or hidden.shape[2] != width:
        raise ValueError(
            f"The layer's input has shape {tuple(hidden.shape)}, but must be "
            f"[batch, tokens, {width}]. Check the width of inputs_embeds."
        )
    batch, length, _ = hidden.shape
    past = pair[0].shape[-2] if pair and pair[0].dim() > 1 else 0
    for each in pair or ():
        if each.shape != (batch, heads.keys, past, heads.size):
            raise ValueError(
                f"The cache has shape {tuple(each.shape)}, but this model and a batch of {batch} "
                f"need ({batch}, {heads.keys}, length, {heads.size}). Pass the cache that came "
                "from this model and these sequences, or none."
            )
    if isinstance(mask, Tensor) and mask.dim() == 4:
        covered, total = mask.shape[3], past + length
        # The releases that pass cache_position make masks that are too long, and cut them.
        if covered < total or (covered > total and "cache_position" not in call.names):
            raise ValueError(
                f"The attention mask covers {covered} positions, but there are {past} in the "
                f"cache and {length} new. It must cover both."
            )
        broadcast("The attention mask", mask, (batch, heads.queries, length, covered))


def _angles(call: Call, attention: Any, total: int) -> Any:
    if call.position_embeddings is not None or call.position_ids is None:
        return call.position_embeddings
    rotary = attention.rotary_emb  # Up to transformers 4.42 each layer has its own.
    if "position_ids" in parameter_names(rotary.__class__):
        return rotary(call.hidden, call.position_ids)
    tables = rotary(call.hidden, seq_len=total)
    return [table.flatten(0, -2)[call.position_ids] for table in tables]


def tokens_of(
    call: Call, attention: Any, heads: Heads, past: int, is_rotary: bool
) -> Tokens | None:
    """None if native code cannot do what the plain attention would."""
    hidden, mask = call.hidden, call.mask
    batch, length, _ = hidden.shape
    config = getattr(attention, "config", None)
    backend = getattr(config, "_attn_implementation", None) or "eager"
    is_usual = backend in ("eager", "sdpa") or (backend.startswith("flash") and length == 1)
    if not is_usual or getattr(config, "output_attentions", False):
        return None

    is_causal = True
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 4 or not can_read(hidden, mask):
            return None
        if mask.dtype not in DTYPE_CODES and (mask.dtype, backend) != (torch.bool, "sdpa"):
            return None
        # Older GPT-2 keeps a triangle of its own. Elsewhere the mask alone decides.
        is_causal = backend == "eager" and "bias" in attention._buffers
    if not is_rotary:
        return Tokens(batch, length, past, is_causal, mask)

    angles = _angles(call, attention, past + length)
    if angles is None or not can_read(hidden, *angles):
        return None
    shapes = ((batch, length, heads.size), (1, length, heads.size))
    if any(each.shape not in shapes or each.dtype not in DTYPE_CODES for each in angles):
        return None
    cos, sin = (arguments.dense_rows(each)[:, None] for each in angles)
    return Tokens(batch, length, past, is_causal, mask, cos, sin)
