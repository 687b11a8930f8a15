"""File operations that survive a power cut, and that wait while another program holds a file."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import io
import os
import sys
import time
from pathlib import Path
from typing import Any

# Virus scanners, indexers and sync clients open a new file for a moment, and Windows then
# refuses to move it.
PATIENCE_SECONDS = 10.0

_OPEN_FOLDER = os.O_RDWR | 0x2000 if sys.platform == "win32" else os.O_RDONLY  # _O_OBTAIN_DIR
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EBADF)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_STRETCH = 16 << 20


class EagerFile(io.BufferedWriter):
    """A new file whose data starts for the disk at once, so that fsync finds little left to do."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._sent = 0

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        for start in range(0, len(view), _STRETCH):
            super().write(view[start : start + _STRETCH])
            if sys.platform == "linux" and (waiting := self.tell() - self._sent) >= _STRETCH:
                # It starts the writes. The stretches before are on the disk, and leave the cache.
                os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                self._sent += waiting
        return len(view)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_file(path: Path) -> None:
    _sync(path, os.O_RDWR)  # Windows flushes only what is open for writing.


def sync_folders(*folders: Path) -> None:
    """Makes the names in the folders durable, on the file systems that offer that."""
    for folder in folders:
        try:
            _sync(folder, _OPEN_FOLDER)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise


def make_folder(folder: Path) -> None:
    """Creates a folder and its parents, durably."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    sync_folders(*(each.parent for each in missing))


def move(source: Path, destination: Path) -> None:
    """Renames a file or folder, over any file of that name."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.01
    while time.monotonic() < deadline:
        with contextlib.suppress(PermissionError):
            source.replace(destination)
            return
        time.sleep(pause)
        pause = min(2 * pause, 0.5)
    source.replace(destination)


def exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step. Returns False, with nothing changed, where it cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
