"""Chooses the dropout seed of each pass through a layer."""

from __future__ import annotations

import random
import threading

import torch

_REMEMBERED_PASSES = 1 << 14


class _Stream:
    """A sequence of dropout seeds. Layers with one config seed share it, so their masks differ."""

    def __init__(self, seed: int) -> None:
        self._random, self._lock = random.Random(seed), threading.Lock()
        self._by_ticket: dict[int, int] = {}

    def seed_for(self, ticket: int) -> int:
        with self._lock:
            if ticket not in self._by_ticket:
                if len(self._by_ticket) >= _REMEMBERED_PASSES:
                    del self._by_ticket[next(iter(self._by_ticket))]
                self._by_ticket[ticket] = self._random.getrandbits(62)
            return self._by_ticket[ticket]


_streams: dict[int, _Stream] = {}


def restart(seed: int) -> None:
    """Restarts the sequence of dropout seeds for this config seed."""
    _streams[seed] = _Stream(seed)


def next_seed(seed: int) -> int:
    """Returns a pass's dropout seed, from the config's seed or, if that is negative, torch's RNG.

    Activation checkpointing rewinds torch's generator to repeat a pass. A number drawn from it (the
    ticket) therefore identifies the repeated pass, which must get the same dropout masks.
    """
    ticket = int(torch.randint(1 << 62, (), device="cpu"))
    if seed < 0:
        return ticket
    if seed not in _streams:  # The layer was unpickled.
        restart(seed)
    return _streams[seed].seed_for(ticket)
