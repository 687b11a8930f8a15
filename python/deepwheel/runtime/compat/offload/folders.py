"""Folders for swap files, each with one owner, in a directory that any number of jobs can share.

A folder has a lock file beside it, which is made before it and removed after it. The owner holds
the lock for as long as it lives, so a lock that can be taken marks the folder of a dead process.

filelock does not fit here. Depending on its version, it falls back to comparing process ids, or a
forked child releases the parent's lock.
"""

from __future__ import annotations

import os
import re
import secrets
import socket
import stat
import sys
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

import psutil

from ..locks import try_to_lock

_LOCK_NAME = re.compile(r"deepwheel-([0-9a-f]{8})-[0-9a-f]{12}\.lock")
# Others may be shared between machines, and mounted so that each machine sees only its own locks.
_LOCAL_SYSTEMS = (
    *("bcachefs", "btrfs", "exfat", "ext2", "ext3", "ext4", "f2fs", "fuseblk", "ntfs3"),
    *("overlay", "tmpfs", "vfat", "xfs", "zfs"),
)

_held: set[int] = set()  # the descriptors of our locks

if sys.platform == "win32":

    def _drop(lock: Path, descriptor: int) -> None:
        os.close(descriptor)
        with suppress(OSError):  # This fails while anyone else has it open.
            lock.unlink()

    def _sees_all_locks(directory: Path) -> bool:
        return True

else:

    def _drop(lock: Path, descriptor: int) -> None:
        with suppress(OSError):  # First, so that the next to take the lock finds it gone.
            lock.unlink()
        os.close(descriptor)

    def _sees_all_locks(directory: Path) -> bool:
        systems = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
        above = (systems[each] for each in (directory, *directory.parents) if each in systems)
        return next(above, None) in _LOCAL_SYSTEMS

    def _close_in_child() -> None:
        """Keeps a worker that outlives a killed job from holding the job's locks."""
        while _held:
            os.close(_held.pop())

    os.register_at_fork(after_in_child=_close_in_child)


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _new_lock(directory: Path) -> tuple[Path, int | None]:
    """Creates and takes a lock with a new name. Without locks, there is no file or descriptor."""
    while True:
        lock = directory / f"deepwheel-{_machine()}-{secrets.token_hex(6)}.lock"
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            is_ours = try_to_lock(descriptor)
        except OSError as error:
            _drop(lock, descriptor)
            warnings.warn(
                f"Files in {directory} cannot be locked ({error.strerror}). If this job is killed, "
                "delete its deepwheel-* folders there yourself.",
                RuntimeWarning,
                stacklevel=1,
            )
            return lock, None
        if is_ours and lock.exists():
            _held.add(descriptor)
            return lock, descriptor
        _drop(lock, descriptor)  # A job that is starting too took it for a dead process's.


def _clear(folder: Path) -> bool:
    """Removes the swap files in a folder, and all that is then empty. Returns whether all went."""
    failures: list[OSError] = []
    if folder.is_symlink() or not folder.exists():
        return True
    for parent, _, names in os.walk(folder, topdown=False, onerror=failures.append):
        for name in (each for each in names if each.endswith(".swp")):
            try:
                Path(parent, name).unlink(missing_ok=True)
            except OSError as error:
                failures.append(error)
        with suppress(OSError):
            Path(parent).rmdir()
    return not failures


def _remove(lock: Path, descriptor: int | None) -> None:
    """Removes the folder of a lock that we hold. If a file stays, so does the lock's file."""
    is_clear = False
    try:
        is_clear = _clear(lock.with_suffix(""))
    finally:
        if descriptor is not None:
            _held.discard(descriptor)
            if is_clear:
                _drop(lock, descriptor)
            else:
                os.close(descriptor)


def _remove_if_dead(lock: Path, user: int) -> None:
    status = lock.lstat()
    if status.st_uid != user or not stat.S_ISREG(status.st_mode):
        return
    descriptor, is_dead = os.open(lock, os.O_RDWR), False
    try:
        is_dead = try_to_lock(descriptor)
    finally:
        if not is_dead:
            os.close(descriptor)
    if is_dead:
        _remove(lock, descriptor)


def _remove_leftovers(own: Path) -> None:
    """Removes the folders beside our own lock that dead processes of the same user have left."""
    user = own.stat().st_uid  # Some mounts give our files to another id than ours.
    for lock in own.parent.glob("deepwheel-*.lock"):
        if lock == own or not (match := _LOCK_NAME.fullmatch(lock.name)):
            continue
        with suppress(OSError):
            if match[1] == _machine() or _sees_all_locks(own.parent):
                _remove_if_dead(lock, user)


class SwapFolder:
    """A new folder, which lasts until `remove()`, its owner's collection, or the process's exit.

    Only the process that made it removes it.
    """

    def __init__(self, directory: os.PathLike[str] | str, owner: object) -> None:
        directory = Path(directory).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        self._lock, self._descriptor = _new_lock(directory.resolve())
        self.path = self._lock.with_suffix("")
        self.waits: list[Callable[[], object]] = []  # for the transfers that may have files open
        # Unlike weakref.finalize, it also runs when a child of multiprocessing ends.
        self.remove = Finalize(owner, self._finish, exitpriority=-1)
        if self._descriptor is not None:
            _remove_leftovers(self._lock)
        self.path.mkdir(0o700)

    def _finish(self) -> None:
        while self.waits:
            with suppress(OSError):  # Nothing will read what failed to be written.
                self.waits.pop()()
        _remove(self._lock, self._descriptor)
