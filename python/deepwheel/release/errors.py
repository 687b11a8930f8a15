"""The exception that the release commands raise for expected failures."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..runtime.doctor.console import explain


class ReleaseError(Exception):
    """An expected failure. The command prints only its message: the cause and the remedy."""


@contextmanager
def trying_to(verb: str, path: Path) -> Iterator[None]:
    """Turns a failed file operation in the block into a ReleaseError that names the path."""
    try:
        yield
    except OSError as error:
        raise ReleaseError(f"Cannot {verb} {path}: {explain(error)}") from error
