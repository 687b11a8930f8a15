"""Times several contenders side by side, so that the machine's moods hit them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

NEAR_THE_LIMIT = 0.9

Times = dict[str, list[float]]


class Result(NamedTuple):
    name: str
    speedup: float
    target: float | None


results: list[Result] = []  # of this process, for the plot


def with_results(benchmark: Callable[[], bool]) -> tuple[bool, list[Result]]:
    return benchmark(), results


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 31, pause: float = 0
) -> Times:
    """Seconds in each round. The order reverses from one round to the next."""
    times: Times = {name: [] for name in contenders}
    for index in range(rounds):
        for name in reversed(times) if index % 2 else times:
            time.sleep(pause)
            start = time.perf_counter()
            contenders[name]()
            times[name].append(time.perf_counter() - start)
    return times


def speedup(times: Times, ours: str, peer: str) -> float:
    return statistics.median(theirs / own for own, theirs in zip(times[ours], times[peer]))
