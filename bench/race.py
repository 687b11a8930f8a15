"""Times several contenders in alternating turns, so that changes in load affect them equally."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

NEAR_THE_LIMIT = 0.9  # the share of a bandwidth limit that counts as reaching it

Times = dict[str, list[float]]


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 31,
    pause: float = 0,
    prepare: Callable[[], object] = lambda: None,
) -> Times:
    """Returns each contender's seconds in each round. The order reverses every round.

    `prepare` runs before each turn, and is not timed.
    """
    times: Times = {name: [] for name in contenders}
    for index in range(rounds):
        for name in reversed(times) if index % 2 else times:
            prepare()
            time.sleep(pause)
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
    return times


def speedup(times: Times, ours: str, peer: str) -> float:
    """Returns the median over rounds of the peer's time divided by ours."""
    return statistics.median(theirs / own for own, theirs in zip(times[ours], times[peer]))
