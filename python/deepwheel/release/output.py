"""Writes files atomically: whole or not at all."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..runtime.doctor import stopping
from .errors import trying_to


def _quietly(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


class _Batch(ExitStack):
    """Temporary files that take their places together. Without commit(), nothing is left."""

    def __init__(self) -> None:
        super().__init__()
        self._places: dict[Path, Path] = {}

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        partial = path.with_name(f".deepwheel.{os.getpid()}.{len(self._places)}.part")
        self._places[partial] = path
        with trying_to("write", path):
            for folder in reversed(path.parents):
                if not os.path.lexists(folder):
                    self.callback(_quietly, folder.rmdir)  # if it stays empty
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():  # The rename would find that out too late.
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            self.callback(_quietly, partial.unlink)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())

    def commit(self) -> None:
        for partial, path in self._places.items():
            with trying_to("write", path):
                partial.replace(path)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is synced and renamed to `path` if the block succeeds."""
    with _Batch() as batch:
        with batch.open(path) as file:
            yield file
        batch.commit()


def write_whole(path: Path, data: bytes) -> Path:
    with whole_file(path) as file:
        file.write(data)
    return path


def write_together(files: Mapping[Path, bytes]) -> None:
    """Writes several files, and replaces none of them until all are on disk."""
    with _Batch() as batch:
        for path, data in files.items():
            with batch.open(path) as file:
                file.write(data)
        with stopping.only_after("writing every file"):
            batch.commit()
