"""Writes files atomically: whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import ReleaseError


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is synced and renamed to `path` if the block succeeds."""
    partial = path.with_name(f".deepwheel.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise ReleaseError(
            f"Cannot write {path}: {error.strerror}. "
            "Make room on that disk, or choose a folder that you can write to."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_whole(path: Path, data: bytes) -> Path:
    with whole_file(path) as file:
        file.write(data)
    return path
