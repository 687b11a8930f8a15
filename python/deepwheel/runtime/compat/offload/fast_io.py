"""Makes the zip writer, the file reader and the checkpoint converter of 0.20.4 run on Windows."""

from __future__ import annotations

import os
from types import SimpleNamespace
from typing import Any

from ..patching import Function, replace, wrap

_PAGE = 4096
_MAPS = "/proc/self/maps"


def _override_os(module: Any, **functions: object) -> None:
    """Changes what `os` means in this module alone, and keeps other fixes' changes to it."""
    replace(module, os=SimpleNamespace(**{**vars(module.os), **functions}))


def _fstat_with_block_size(descriptor: int) -> Any:
    status = os.fstat(descriptor)
    if hasattr(status, "st_blksize"):
        return status
    fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
    return SimpleNamespace(**fields, st_blksize=_PAGE)


def _shorten_only(descriptor: int, size: int) -> None:
    if size < os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, size)


def write_zip_once(module: Any) -> None:
    """Makes FastFileWriter.save() write each byte once, in order, with calls that Windows has.

    Stock needs st_blksize and os.pwrite. It also lengthens the file first, and writes the last
    window's tail before its body. Windows answers each of those by writing zeros.
    """
    _override_os(module, fstat=_fstat_with_block_size, ftruncate=_shorten_only)

    @wrap(module.FastFileWriter, "_window_bytes")
    def _(original: Function, writer: object) -> tuple[int, int]:
        _alignment, window = original(writer)
        return 1, window  # Our async_io takes any length, so no tail is left for os.pwrite.


def _open_binary(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_BINARY", 0))


def _seek_and_read(descriptor: int, count: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)  # Nothing else uses the reader's descriptor.
    return os.read(descriptor, count)


def read_anywhere(module: Any) -> None:
    """Lets FastFileReader run without os.pread and /proc, and keeps it out of text mode."""
    _override_os(module, open=_open_binary, pread=getattr(os, "pread", _seek_and_read))

    @wrap(module.FileMap, "__init__")
    def _(original: Function, file_map: Any, path: str) -> None:
        try:
            original(file_map, path)
        except FileNotFoundError as error:
            if error.filename != _MAPS:
                raise
            file_map.spans = []  # With no known mapping, callers take tensors from memory.


def prefetch_if_possible(module: Any) -> None:
    """Skips the converter's read-ahead of expert files where os.posix_fadvise is missing."""

    @wrap(module, "_prefetch_key_ranges")
    def _(original: Function, paths: list[str]) -> None:
        if hasattr(os, "posix_fadvise"):
            original(paths)
