"""Lets DeepSpeed read its config and host files as Windows Notepad saves them."""

from __future__ import annotations

import io
from pathlib import Path
from types import ModuleType
from typing import Any

from ..patching import own_builtins


def read_text(file: Any) -> str:
    """Returns a UTF-8 file's text, without its byte order mark."""
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not in UTF-8 ({error}). Save it as UTF-8.") from error


def _open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if mode != "r" or args or kwargs:
        return open(file, mode, *args, **kwargs)  # noqa: PTH123
    return io.StringIO(read_text(file))


def read_utf8(module: ModuleType) -> None:
    """Makes DeepSpeed read text files as UTF-8, with or without a byte order mark.

    Stock reads configs in the system's code page, and fails on a byte order mark.
    """
    own_builtins(module)["open"] = _open
