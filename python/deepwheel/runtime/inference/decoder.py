"""Turns each new token into the next one's logits, while nothing can change the model."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, arange, nn

from ..native import interrupts
from .caches import open_cache
from .call import checked_input
from .leaves import RmsNorm
from .shortcut import Shortcut, Step
from .stack import Stack
from .stretch import Stretch

_MOST_STEPS = 128  # of a stretch. Those after the end of the text are packed for nothing.

# The kinds of RoPE in which a position's tables do not depend on the length of the sequence
_FIXED_ROPES = ("default", "linear", "yarn", "llama3")


class Decoder:
    """Goes on from a step that took the stack's shortcut. Its cache is up to date after close()."""

    def __init__(
        self, stack: Stack, shortcut: Shortcut, held: object, head: nn.Module, step: Step, most: int
    ) -> None:
        """Prepares for up to `most` more steps. `held` keeps the layers' weights alive."""
        self._record, self._shortcut, self._plan = stack.record, shortcut, shortcut.plan
        self._held = held
        self._cache, self._positions, self._left = step.cache.cache, step.positions + 1, most
        self._mask = None if step.mask is None or step.mask.all() else step.mask
        ends = (getattr(stack, name) for name in self._shortcut.ends)
        self._words, self._placer, self._norm = ends
        self._head = head
        self._stretch: Stretch | None = None
        self._vectors: Sequence[Tensor] = ()  # of the stretch's positions, where there is no RoPE
        self._taken = 0  # of the stretch's steps
        self._ahead: Tensor | None = None
        if self._shortcut.has_rope:
            self._placeable = most if getattr(self._placer, "rope_type", "") in _FIXED_ROPES else 0
        else:
            self._placeable = len(self._placer.weight) - int(self._positions.max())

    def _start_stretch(self, hidden: Tensor) -> Stretch:
        taken = self._taken
        self.close()
        self._positions = self._positions + taken
        self._left, self._placeable = self._left - taken, self._placeable - taken
        # A single position may be past the table's end, which then raises in its turn.
        most = max(min(self._left, self._placeable, _MOST_STEPS), 1)
        positions = self._positions + arange(most, device=hidden.device)
        tables: Any = None
        if self._shortcut.has_rope:
            tables = [each.contiguous() for each in self._placer(hidden, positions)]
        else:
            self._vectors = self._placer(positions).split(1, 1)
            hidden = hidden + self._vectors[0]
        mask = self._mask
        if mask is not None:
            missing = self._cache.get_seq_length() + most - mask.shape[1]
            mask = self._shortcut.four_dimensional(nn.functional.pad(mask, (0, missing), value=1))
        cache = open_cache(self._cache, len(self._plan.layers))
        hidden = checked_input(hidden, self._plan)
        self._stretch = Stretch(self._plan, cache, hidden, mask, tables, most)
        norm, outputs = self._norm, self._stretch.outputs
        is_ours = isinstance(norm, RmsNorm)
        self._normed = norm.call_on(outputs) if is_ours else partial(norm.forward, outputs)
        return self._stretch

    def _run(self, tokens: Tensor) -> Tensor:
        hidden, stretch = self._words.forward(tokens), self._stretch
        if stretch is None or stretch.steps_run == stretch.length:
            stretch = self._start_stretch(hidden)
        if self._vectors:
            hidden = hidden + self._vectors[stretch.steps_run]
        stretch.run(hidden)
        self._record.native_calls += 1
        logits: Tensor = self._head.forward(self._normed())
        return logits

    def run_ahead(self, tokens: Tensor) -> None:
        """Queues the next step, if it has room. It counts only once logits() has asked for it."""
        if self._stretch and self._stretch.steps_run < self._stretch.length:
            self._ahead = self._run(tokens)

    def logits(self, tokens: Tensor) -> Tensor:
        """Returns logits [batch, 1, vocabulary] for tokens [batch, 1]."""
        logits, self._ahead = self._run(tokens) if self._ahead is None else self._ahead, None
        self._taken += 1
        return logits

    def close(self) -> None:
        """Writes the steps so far to the cache."""
        with interrupts.deferred():
            stretch, self._stretch, taken, self._taken = self._stretch, None, self._taken, 0
            if stretch:
                stretch.write(taken)
