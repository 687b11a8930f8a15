"""A lock on a file, which the system releases when its process dies."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sys
import time
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _set(descriptor: int, is_locked: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _set(descriptor: int, is_locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)


_HELD = (errno.EAGAIN, errno.EACCES)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EINVAL)
_CAN_DELETE_OPEN = sys.platform != "win32"
_open: set[Lock] = set()


def _close_in_child() -> None:
    """A forked worker that outlived its parent would otherwise keep the parent's locks."""
    while _open:
        os.close(_open.pop()._descriptor)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)


def try_to_lock(descriptor: int) -> bool:
    """Returns False if the lock is held. Raises OSError if the file system has no locks."""
    try:
        _set(descriptor, True)
    except OSError as error:
        if error.errno in _HELD:
            return False
        raise
    return True


class Lock:
    """Holds the lock from its creation until release(). Any thread may release it.

    It raises TimeoutError if another holds it for longer than `patience` seconds, and
    FileNotFoundError if that one deletes the file. On a file system that has no locks, it succeeds.
    """

    def __init__(self, path: Path, patience: float = math.inf) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _open.add(self)
        deadline = time.monotonic() + patience
        try:
            while not self._attempt():
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"Another process holds {path}.")
                time.sleep(0.02)
            if _CAN_DELETE_OPEN and not os.path.samestat(os.fstat(self._descriptor), path.stat()):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        except BaseException:
            self._close()
            raise

    def _attempt(self) -> bool:
        try:
            return try_to_lock(self._descriptor)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        return True

    def _close(self) -> None:
        _open.remove(self)
        os.close(self._descriptor)

    def release(self) -> None:
        if self in _open:
            with contextlib.suppress(OSError):
                _set(self._descriptor, False)  # Windows may take its time after the close.
            self._close()

    def delete(self) -> None:
        """Deletes the file, never from under the next holder, and releases the lock."""
        if not _CAN_DELETE_OPEN:
            self.release()
        try:
            self._path.unlink()
        finally:
            self.release()
