"""Runs a command so that it ends with its output or with one message, never with a traceback."""

from __future__ import annotations

import errno
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from . import stopping

_NOT_A_FOLDER = "A part of that path is not a folder. Move it away, or give another path."
_NOT_ALLOWED = "Change its permissions, close any program that has it open, or use another place."
_NO_ROOM = "Make room on that disk, or use another."
_REMEDIES = {
    errno.EACCES: _NOT_ALLOWED,
    errno.EPERM: _NOT_ALLOWED,
    errno.EROFS: "Use a disk that can be written to.",
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: _NO_ROOM,
    errno.EEXIST: _NOT_A_FOLDER,
    errno.ENOTDIR: _NOT_A_FOLDER,
    errno.EISDIR: "A file is needed there. Move the folder away, or give another path.",
    errno.ENAMETOOLONG: "Use a shorter path.",
    errno.ELOOP: "A link in that path leads back to itself. Repair or remove it.",
    errno.EIO: "Check the disk, or its connection.",
    errno.EPIPE: "Send it to a file, or to a program that reads all of it.",
}


def explain(error: OSError) -> str:
    """Returns the cause of a failed file operation, and its remedy."""
    remedy = _REMEDIES.get(error.errno or 0, "Check the path, and any link in it.")
    return f"{error.strerror or error}. {remedy}"


def write(stream: TextIO, text: str) -> None:
    """Writes to stdout or stderr at once. After a failure, the stream discards what it gets."""
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        # Python would flush the same text again at exit, and report that failure too.
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OSError(error.errno, error.strerror, "the command's output") from error


def show(result: object) -> None:
    """Prints a command's result to stdout."""
    write(sys.stdout, f"{result}\n")


def tell(text: str) -> None:
    """Prints a remark to stderr. A closed console does not stop the command."""
    with suppress(OSError):
        write(sys.stderr, f"{text}\n")


def _outcome(command: Callable[[], int], expected: tuple[type[Exception], ...]) -> tuple[int, str]:
    try:
        Path.cwd()
    except OSError as error:  # pip and torch would each fail with a traceback.
        return 1, f"Cannot use the current folder: {error.strerror}. Change to another."
    try:
        with stopping.at_once():
            return command(), ""
    except stopping.Stopped as stop:
        return stop.status, str(stop)
    except expected as error:
        return 1, str(error)
    except OSError as error:
        return 1, f"Cannot use {error.filename or 'a file'}: {explain(error)}"


def run(name: str, command: Callable[[], int], *expected: type[Exception]) -> int:
    """Runs the command and returns its exit status. An `expected` error's text is its message."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows takes only the ANSI code page, and paths can hold any character.
        sys.stdout.reconfigure(errors="backslashreplace")
    status, message = _outcome(command, expected)
    if message:
        tell(f"{name}: {message}")
    return status
