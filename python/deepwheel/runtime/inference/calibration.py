"""Finds which inputs of a model's matrices are large, from one pass over random tokens.

The same few channels are large for any text, so rounding can favour their weights with no data.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from .classes import parameter_names, plain_class
from .projection import Projection
from .registry import family_of_stack

_LENGTH = 128
_COMMON_TOKENS = 20_000  # Tokenizers number the common ones first.


def _token_table(stack: Any) -> Tensor | None:
    """Returns the token embeddings, unless the stack takes no tokens or an app has removed them."""
    if "input_ids" not in parameter_names(plain_class(stack)):
        return None
    try:
        return getattr(stack.get_input_embeddings(), "weight", None)
    except (AttributeError, NotImplementedError):
        return None


def _run(stack: Any, table: Tensor) -> None:
    config = stack.config
    limits = (
        getattr(config, f"max_{each}", 0) for each in ("position_embeddings", "target_positions")
    )
    length = min([_LENGTH, *filter(None, limits)])
    draws = torch.rand((1, length), generator=torch.Generator().manual_seed(0), device="cpu")
    tokens = (draws**4 * min(len(table), _COMMON_TOKENS)).long().to(table.device)
    plain_class(stack).forward(stack, input_ids=tokens, use_cache=False)


@torch.no_grad()
def input_energies(model: nn.Module) -> dict[nn.Module, Tensor]:
    """Returns each input's mean square, for the matrices of every stack that takes tokens."""
    found: dict[nn.Module, Tensor] = {}

    def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        found[module] = args[0].float().flatten(0, -2).square().mean(0)

    for stack in filter(family_of_stack, model.modules()):
        matrices = [each for each in stack.modules() if isinstance(each, Projection)]
        table = _token_table(stack)
        if table is None or any(each.is_shard or each.is_quantized for each in matrices):
            continue
        with ExitStack() as hooks:
            for each in matrices:
                hooks.enter_context(each.register_forward_pre_hook(note))
            _run(stack, table)
    return {module: each for module, each in found.items() if each.isfinite().all()}
