"""Converts paths, descriptors and error codes to and from the library's form. Needs no torch."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def native_path(path: str) -> bytes:
        """Returns the path in UTF-16, with the prefix that lifts the 260-character limit."""
        full = os.path.abspath(path)  # noqa: PTH100, which leaves ".." in
        if not full.startswith(("\\\\?\\", "\\\\.\\")):
            full = "\\\\?\\UNC" + full[1:] if full.startswith("\\\\") else "\\\\?\\" + full
        return (full + "\0").encode("utf-16-le", "surrogatepass")

    def handle_of(descriptor: int) -> int:
        return msvcrt.get_osfhandle(descriptor)

    def _path_of(descriptor: int) -> str:
        name, handle = ctypes.create_unicode_buffer(1 << 15), ctypes.c_void_p(handle_of(descriptor))
        if not ctypes.windll.kernel32.GetFinalPathNameByHandleW(handle, name, len(name), 0):
            raise ctypes.WinError()
        return name.value.replace("\\\\?\\UNC", "\\", 1).removeprefix("\\\\?\\")

    def error_of(code: int) -> OSError:
        return ctypes.WinError(code)

else:

    def native_path(path: str) -> bytes:
        return os.fsencode(Path(path).absolute())

    def handle_of(descriptor: int) -> int:
        return descriptor

    def _path_of(descriptor: int) -> str:
        return str(Path(f"/proc/self/fd/{descriptor}").readlink())

    def error_of(code: int) -> OSError:
        return OSError(code, os.strerror(code))


def name_of(descriptor: int) -> str:
    with contextlib.suppress(OSError):
        return _path_of(descriptor)
    return f"descriptor {descriptor}"
