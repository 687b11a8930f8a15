"""The mask and the RoPE tables that a layer's call gives its attention."""

from __future__ import annotations

import torch
from torch import Tensor

from ..native import arguments
from ..native.attention import Tokens
from ..native.tensors import DTYPE_CODES, broadcast
from .builder import Sight
from .classes import can_read
from .reasons import Routine, Unfit
from .rope import Arguments


def _mask_of(given: Arguments, sight: Sight, past: int, may_be_longer: bool) -> Tensor | None:
    hidden = given["hidden_states"]
    batch, length, _ = hidden.shape
    mask = sight.mask(given) if sight.mask else given.get("attention_mask")
    if mask is None:
        # Then only sdpa adds a causal mask, and it knows nothing of a cache.
        is_implied = sight.has_triangle or (sight.backend != "eager" and not past)
        if sight.is_causal and length > 1 and not is_implied:
            raise Unfit("its layers get no causal mask")
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 4 or not can_read(hidden, mask):
        raise Routine("its attention mask is not a plain tensor of four dimensions")
    if mask.dtype not in DTYPE_CODES and (mask.dtype, sight.backend) != (torch.bool, "sdpa"):
        raise Unfit(f"its attention mask is {mask.dtype}")
    covered, total = mask.shape[3], past + length
    is_too_long = (covered > total and not may_be_longer) or mask.shape[2] > length
    if covered == 1 < total or is_too_long:
        raise Unfit("its attention mask has another size than its tokens and cache")
    if covered < total:
        raise ValueError(
            f"The attention mask covers {covered} positions, but there are {past} in the cache and "
            f"{length} new. It must cover both."
        )
    if mask.shape != (batch, 1, length, covered):
        broadcast("The attention mask", mask, (batch, sight.queries, length, covered))
    return mask


def tokens_of(given: Arguments, sight: Sight, past: int, may_be_longer: bool) -> Tokens:
    """Raises Unfit if native code cannot do with these arguments what the plain attention would.

    Some releases of transformers make masks that are longer than the cache, and cut them.
    """
    hidden, rope = given["hidden_states"], sight.rope
    batch, length, _ = hidden.shape
    mask = _mask_of(given, sight, past, may_be_longer)
    is_causal = sight.has_triangle or (mask is None and sight.is_causal)
    if rope is None:
        return Tokens(batch, length, past, is_causal, mask)

    tables = rope.tables(given, rope.source, past + length)
    if tables is None or len(tables) != 2 or not can_read(hidden, *tables):
        raise Routine("its RoPE tables are not two plain tensors")
    width = tables[0].shape[-1]
    size, shapes = width * (2 if rope.in_pairs else 1), ((batch, length, width), (1, length, width))
    is_fit = all(each.shape in shapes and each.dtype in DTYPE_CODES for each in tables)
    if not is_fit or size > sight.size or size % 2:
        raise Unfit("its RoPE tables have an unusual shape or type")
    cos, sin = (arguments.dense_rows(each)[:, None] for each in tables)
    return Tokens(batch, length, past, is_causal, mask, size, cos, sin)
