"""Runs a stack's program for one new token after another, in the room that its KV cache has."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..native.attention import Tokens
from .caches import Pairs
from .classes import autocast_dtype
from .growth import Growth
from .plan import Plan
from .tokens import tokens_of


def step_tokens(
    plan: Plan,
    hidden: Tensor,
    mask: Tensor | None,
    tables: Sequence[Tensor] | None,
    past: int,
    steps: int = 1,
) -> Tokens:
    """Returns the first step's tokens for a layer whose cache has the latest `past` positions."""
    if mask is not None and mask.shape[3] > past + steps:
        mask = mask[..., -past - steps :]
    given = {"hidden_states": hidden, "attention_mask": mask, "position_embeddings": tables}
    return tokens_of(given, plan.sights[0], past, may_be_longer=True)


class Stretch:
    """Consecutive single-token steps, packed in advance. The cache shows them only on write()."""

    def __init__(
        self,
        plan: Plan,
        cache: Pairs,
        hidden: Tensor,
        mask: Tensor | None,
        tables: Sequence[Tensor] | None,
        most: int = 1,
        wants_states: bool = False,
    ) -> None:
        """Finds room for up to `most` steps, with inputs like `hidden`.

        The mask has four dimensions and ends with the last of those steps. The RoPE tables have a
        position for each, and are contiguous if there are several.
        """
        self._cache, dtype = cache, autocast_dtype(plan.device) or plan.dtype
        self._growth = growth = Growth(
            cache.tensors, plan.cache_shapes, cache.windows, hidden, dtype, is_kept=True
        )
        self.length = min(most, 1 + growth.spare())
        first = tables and [each[:, :1] if most > 1 else each for each in tables]
        self._kept, groups = [], []  # The first keeps the tensors alive.
        for room in growth.rooms:
            tokens = step_tokens(plan, hidden, mask, first, room.shape.length - 1, most)
            self._kept.append(tokens)
            groups.append(tokens.packed_steps(self.length, room.kv_buffer.dtype, room.to_move))
        self._tokens = [*map(b"".join, zip(*groups))]
        self._caches = [growth.packed(is_moved) for is_moved in (False, True)[: self.length]]
        program = plan.program_with_states if wants_states else plan.program
        shape = ((len(plan.layers) if wants_states else 1) * len(hidden), *hidden.shape[1:])
        self.outputs = hidden.new_empty(shape, dtype=torch.promote_types(hidden.dtype, dtype))
        self._run = program.runner(len(hidden), self.outputs)
        self.steps_run = 0

    def run(self, hidden: Tensor) -> None:
        """Runs the next step on a contiguous input, and overwrites the outputs."""
        step = self.steps_run
        self._run(hidden, self._tokens[step], self._caches[step > 0])
        self.steps_run += 1

    def write(self, steps: int) -> None:
        """Extends the cache by so many of the steps that have run. Call it once."""
        if steps:
            self._cache.write(self._growth.views(steps - 1), steps)
