"""Describes one read or write to the file engine, and reports its outcome. Needs no torch."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import Union

from .. import abi
from ..abi import TransferState
from . import system

File = Union[str, bytes, "os.PathLike[str]", int]

_NO_ROOM = "Free some space, or choose another disk."
_NO_RIGHT = "Check its permissions and its folder's, and that no other program has locked it."
_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: _NO_ROOM,
    errno.EDQUOT: _NO_ROOM,
    errno.EFBIG: "Raise the limit on file sizes, or choose another file system.",
    errno.EACCES: _NO_RIGHT,
    errno.EPERM: _NO_RIGHT,
    errno.EROFS: "Choose a disk that can be written.",
    errno.ENOENT: "Check the path. A write does not create folders.",
    errno.EISDIR: "Give the path of a file.",
    errno.EBADF: "Give a descriptor that is open for this.",
    errno.EMFILE: "Raise the limit on open files, or lower queue_depth.",
    errno.EIO: "Check the disk's health.",
}


class TransferError(OSError, RuntimeError):
    """A read or write failed. Stock DeepSpeed raises RuntimeError, and its callers catch that."""

    def __str__(self) -> str:
        return str(self.strerror)


def _place_of(name: str) -> str:
    """Returns one text for every spelling of a file's path."""
    try:
        return os.path.normcase(os.path.realpath(name))
    except OSError:  # Windows cannot follow some paths. The transfer may work all the same.
        return os.path.normcase(os.path.abspath(name))  # noqa: PTH100


class Transfer:
    """One request to the file engine. It keeps its buffer and descriptor until close()."""

    def __init__(
        self,
        file: File,
        is_write: bool,
        offset: int,
        address: int,
        size: int,
        release: Callable[[], object],
    ) -> None:
        """`release` owns the buffer, and lets go of it when called."""
        if not 0 <= offset < 2**60:
            raise ValueError(f"file_offset is {offset}, but must be from 0 to 2**60")
        self._release, self._file = release, file
        self.request = abi.Transfer(
            handle=-1, memory=address, bytes=size, offset=offset, is_write=is_write
        )
        if isinstance(file, int):
            self._file = os.dup(file)  # The caller may close its own before the wait.
            self.request.handle = system.handle_of(self._file)
        elif "\0" in (path := os.fsdecode(file)) or not path:
            raise ValueError(f"filename is {path!r}, which no file can be called")
        else:
            self.request.path = system.native_path(path)
        self.name = system.name_of(file) if isinstance(file, int) else os.fsdecode(file)
        self.place = _place_of(self.name)

    @property
    def has_moved(self) -> bool:
        return bool(self.request.outcome.state == TransferState.MOVED)

    def close(self) -> TransferError | None:
        """Releases the buffer and descriptor, once the transfer has ended. Returns any failure."""
        try:
            is_fine = self.request.outcome.state in (TransferState.MOVED, TransferState.NOT_STARTED)
            return None if is_fine else self._failure()
        finally:
            self._release()
            if isinstance(self._file, int):
                descriptor, self._file = self._file, ""
                os.close(descriptor)

    def _failure(self) -> TransferError:
        request, name = self.request, self.name
        if request.outcome.state == TransferState.FILE_TOO_SHORT:
            code: int | None = errno.EIO
            size = request.outcome.file_size
            reason = f"it has only {size} bytes. Check the buffer's size and the file."
        else:
            cause = system.error_of(request.outcome.error)
            code = cause.errno
            reason = f"{str(cause.strerror).rstrip('.')}. {_REMEDIES.get(code, '')}".rstrip()
        verb = "write" if request.is_write else "read"
        action = f"{verb} {request.bytes} bytes at offset {request.offset} of {name}"
        return TransferError(code, f"Could not {action}: {reason}", name)
