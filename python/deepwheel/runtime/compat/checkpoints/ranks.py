"""Keeps the ranks in step through a save or a load: if one fails, all of them raise."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def own() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(value: T) -> list[T]:
    """Returns every rank's value."""
    values: list[Any] = [value] * count()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _portable(error: BaseException) -> Exception:
    """Returns a form of the error that another rank can unpickle and raise."""
    message = f"On rank {own()}: {getattr(error, 'strerror', None) or error}"
    if isinstance(error, OSError):
        return OSError(error.errno, message + (f": {error.filename}" if error.filename else ""))
    is_plain = isinstance(error, Exception) and error.args == (str(error),)
    is_known = type(error).__module__.split(".")[0] in (
        "builtins",
        "_pickle",
        __name__.split(".")[0],
    )
    return type(error)(message) if is_plain and is_known else RuntimeError(f"{message} ({error!r})")  # type: ignore[return-value]


def together(work: Callable[[], T]) -> list[T]:
    """Runs `work` on every rank, and returns all the results. If any rank raises, all do."""
    try:
        result = work()
    except BaseException as error:
        gather((None, _portable(error)))
        raise
    outcomes: list[tuple[T, Exception | None]] = gather((result, None))
    for _, failure in outcomes:
        if failure:
            raise failure
    return [value for value, _ in outcomes]


def alone(work: Callable[[], T]) -> list[T]:
    """Stands in for together() where the other ranks need not take part."""
    return [work()]
