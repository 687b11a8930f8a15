"""The verdicts of the benchmarks, which tell a missed speed target from a wrong result."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable

FAILED_STATUS = 1
MISSED_STATUS = 10  # Python, argparse and pytest never exit with this.


def word(is_met: bool, is_rehearsal: bool = False) -> str:
    return "rehearsal" if is_rehearsal else "met" if is_met else "MISSED"


def report(is_met: bool, *figures: str) -> bool:
    """Prints a line of figures and its verdict, and returns the verdict."""
    print(*figures, word(is_met), sep="  ", flush=True)
    return is_met


def exit_status(measurements: Iterable[Callable[[], bool]]) -> int:
    """Runs the measurements, each of which says if it met its targets, and returns the status.

    One that raises has failed, and the rest still run.
    """
    has_failed = has_missed = False
    for measure in measurements:
        try:
            has_missed |= not measure()
        except (Exception, SystemExit):
            print(f"{traceback.format_exc()}FAILED", flush=True)
            has_failed = True
    return FAILED_STATUS if has_failed else MISSED_STATUS if has_missed else 0
