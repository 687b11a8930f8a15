"""Times the stages of a task. Standard library only."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Prints the stage's name as it starts, and its time as it ends, however it ends."""
    print(f"== {name}", flush=True)
    start = time.monotonic()
    try:
        yield
    finally:
        minutes, seconds = divmod(round(time.monotonic() - start), 60)
        print(f"Stage time {minutes:3}:{seconds:02}  {name}", flush=True)
