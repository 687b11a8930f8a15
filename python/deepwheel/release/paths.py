"""Reads paths as people type them, and lists folders without passing over what is unreadable."""

from __future__ import annotations

import stat
from pathlib import Path

from .errors import ReleaseError, trying_to


def typed(text: str) -> Path:
    """Returns a command-line argument as a path, with ~ expanded, which Windows shells leave."""
    if not text:
        raise ReleaseError("A path is empty. Give a path, or . for the current folder.")
    path = Path(text)
    if not text.startswith("~"):
        return path
    first, *rest = path.parts
    try:
        home = Path(first).expanduser()
        if first != "~":
            home.stat()  # On Windows, expanduser() makes up a home for any name.
    except (RuntimeError, OSError):
        raise ReleaseError(
            f"Cannot use {text}: there is no home folder {first}. "
            f"Start with ~/ for a path in yours, or write ./{text} for that very name."
        ) from None
    return home.joinpath(*rest)


def children(folder: Path) -> list[Path]:
    """Returns what a folder holds, in order. Path.glob() takes an unreadable one for empty."""
    with trying_to("read", folder):
        return sorted(folder.iterdir())


def is_folder(path: Path) -> bool:
    """Returns whether the path is a folder. Path.is_dir() says no for a broken link."""
    with trying_to("read", path):
        return stat.S_ISDIR(path.stat().st_mode)


def require_file(path: Path) -> None:
    """Refuses all but a regular file that can be read. Opening a named pipe would never return."""
    with trying_to("read", path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise ReleaseError(f"Cannot read {path}: it is not a file. Check the path.")
        path.open("rb").close()
