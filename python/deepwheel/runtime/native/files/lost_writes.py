"""Remembers each failed write that no caller was told of, for the next use of its file."""

from __future__ import annotations

import os
from typing import Optional

from .transfers import TransferError

_Version = Optional[tuple[int, int]]

_lost: dict[str, tuple[TransferError, _Version]] = {}  # by Transfer.place


def _version(place: str) -> _Version:
    try:
        status = os.stat(place)  # noqa: PTH116
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def note(place: str, failure: TransferError) -> None:
    _lost[place] = failure, _version(place)


def forget(failures: list[TransferError]) -> None:
    """Drops the failures that a caller is about to be told of."""
    for place, (failure, _) in list(_lost.items()):
        if failure in failures:
            _lost.pop(place, None)


def check(place: str, awaited: list[TransferError]) -> None:
    """Raises a lost write's failure once, unless its file has since been removed or rewritten.

    `awaited` lists the failures that the caller will hear of anyway.
    """
    failure, version = _lost.get(place, (None, None))
    if failure is None or failure in awaited:
        return
    _lost.pop(place, None)
    if version in (None, _version(place)):
        message = (
            f"An earlier write to this file failed, and nothing waited for it. {failure} "
            "To repair it, write the file again."
        )
        raise TransferError(failure.errno, message, failure.filename)
