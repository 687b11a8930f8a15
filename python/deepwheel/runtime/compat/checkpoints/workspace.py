"""Replaces a file, or a checkpoint's files, so that a fault at any point leaves the old or the new.

The new files are written into a hidden folder, the workspace, as new/NAME. One rename publishes
them where that is possible. Otherwise the old files move out to old/NAME, `old` is renamed to
`replaced`, and the new files move in. So an `old` that is left over means "undo", and a `replaced`
means "finish". The model's files leave first and arrive last, so that a reader which does not know
this finds no checkpoint, and never a mix of two.
"""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from ..locks import Lock
from . import durable, layout

_PREFIX = ".deepwheel-save-"
_INSIDE = f"{_PREFIX}here"
_TURNS = 1000  # how many other saves may go first


def _path_beside(target: Path) -> Path:
    # Short, since Windows limits a path to 260 characters.
    return target.with_name(f"{_PREFIX}{zlib.crc32(os.fsencode(target.name.lower())):08x}")


def _model_last(folder: Path) -> list[str]:
    return sorted(layout.names_in(folder), key=layout.is_model_file)


def _move_all(names: list[str], source: Path, destination: Path) -> None:
    for name in names:
        durable.move(source / name, destination / name)
    durable.sync_folders(destination, source)


def _keep_permissions(old: Path, new: Path) -> None:
    if old.exists():
        if not os.access(old, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only", str(old))
        with contextlib.suppress(PermissionError):  # Some file systems have none to set.
            shutil.copymode(old, new)


def _recover(path: Path) -> None:
    """Undoes or finishes a replacement that was cut short. It can itself be cut short."""
    for marker, origin in (("old", "old"), ("replaced", "new")):
        for name in layout.names_in(path / marker):
            source = path / origin / name
            folder = path.parent if path.name == _INSIDE else path.with_name(name)
            if source.resolve() != source or folder.resolve() != folder:
                raise OSError(errno.ELOOP, "No save leaves a link here", str(source))
            if names := _model_last(source):
                durable.make_folder(folder)
                _move_all(names, source, folder)


def _is_unfinished(path: Path) -> bool:
    return (path / "old").exists() or (path / "replaced").exists()


def _empty(path: Path) -> None:
    """Recovers, and then deletes all but the lock."""
    was_unfinished = _is_unfinished(path)
    _recover(path)
    for name in layout.names_in(path):
        if (path / name).is_dir():
            shutil.rmtree(path / name)
        elif name != "lock":
            (path / name).unlink()
    if was_unfinished:  # A marker that came back would publish the next save's files too early.
        durable.sync_folders(path)


def _remove(path: Path, lock: Lock) -> None:
    try:
        _empty(path)
        lock.delete()
    finally:
        lock.release()
    path.rmdir()


def clear_leftovers(folder: Path) -> None:
    """Recovers and removes the workspaces in a folder whose saves have died."""
    for name in layout.names_in(folder):
        if name.startswith(_PREFIX) and not (folder / name).is_symlink():
            with contextlib.suppress(OSError):  # It is alive, or another user's.
                _remove(folder / name, Lock(folder / name / "lock", patience=0))


def recover(folder: Path) -> None:
    """Makes a tag's folder whole, if a save died while it replaced the files."""
    folder = folder.resolve()
    for path in (folder / _INSIDE, *([_path_beside(folder)] if folder.name else [])):
        try:
            if _is_unfinished(path):
                lock = Lock(path / "lock", patience=60)
                try:
                    _recover(path)
                finally:
                    lock.release()
        except OSError as error:
            if _needs_recovery(path):
                raise OSError(
                    error.errno,
                    f"A save of {folder} was cut short, and putting its files back failed: "
                    f"{error}. Load it where it can be written, with {path.name} beside it.",
                ) from error


def _needs_recovery(path: Path) -> bool:
    waiting = "old/*/*" if (path / "old").exists() else "new/*/*"
    return _is_unfinished(path) and any(path.glob(waiting))


class Workspace:
    """The hidden folder in which the new form of `target` is written."""

    def __init__(self, target: Path, *, is_inside: bool = False) -> None:
        self.target = target
        self.path = target / _INSIDE if is_inside else _path_beside(target)
        self.staged = self.path / "new" / (target.name or "checkpoint")
        self._lock: Lock | None = None
        self._is_shared = is_inside

    def _take(self, patience: float) -> Lock:
        for _ in range(_TURNS):
            with contextlib.suppress(FileExistsError):
                self.path.mkdir()
            try:
                return Lock(self.path / "lock", patience)
            except FileNotFoundError:  # The save that held it has removed it.
                continue
            except TimeoutError:
                break
        raise OSError(errno.EBUSY, "Another save is writing it", str(self.target))

    def open(self, patience: float = durable.PATIENCE_SECONDS) -> None:
        """Takes the workspace for this save alone, and clears what earlier saves have left."""
        durable.make_folder(self.path.parent)
        clear_leftovers(self.path.parent)
        self._lock = self._take(patience)
        _empty(self.path)
        self.staged.parent.mkdir()

    def close(self) -> None:
        """Removes the workspace. What cannot be removed now is left to the next save."""
        lock, self._lock = self._lock, None
        if lock:
            with contextlib.suppress(OSError):
                _remove(self.path, lock)

    def make_staged_folder(self) -> None:
        if self.target.is_file():
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
        self.staged.mkdir()
        _keep_permissions(self.target, self.staged)

    def share_folder(self) -> None:
        """Creates the target now and keeps it in place, for an app that adds files meanwhile."""
        durable.make_folder(self.target)
        self._is_shared = True

    def publish_file(self) -> None:
        durable.sync_file(self.staged)
        _keep_permissions(self.target, self.staged)
        durable.move(self.staged, self.target)
        durable.sync_folders(self.target.parent)

    def publish_folder(self, is_stale: Callable[[str], object] = layout.is_ours) -> None:
        """Puts the staged files, which must be synced, in place of an earlier save's."""
        incoming, present = _model_last(self.staged), _model_last(self.target)
        outgoing = [name for name in present if is_stale(name) or name in incoming]
        for name in set(outgoing) & set(incoming):
            _keep_permissions(self.target / name, self.staged / name)
        folders = [Path(folder) for folder, _, _ in os.walk(self.staged)]
        durable.sync_folders(*folders, self.staged.parent, self.path, self.path.parent)
        if not self.target.exists():
            durable.move(self.staged, self.target)
        elif len({*outgoing, *incoming}) == len(incoming) == len(folders) == 1:  # a single file
            _move_all(incoming, self.staged, self.target)
        elif not (outgoing == present and self._exchange()):
            self._replace_one_by_one(outgoing, incoming)
        durable.sync_folders(self.path.parent)

    def _exchange(self) -> bool:
        old, new = self.target.stat(), self.staged.stat()
        if self._is_shared or (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            return False
        # The working directory would be deleted with the old files.
        return not self.target.samefile(".") and durable.exchange(self.staged, self.target)

    def _replace_one_by_one(self, outgoing: list[str], incoming: list[str]) -> None:
        old, replaced = self.path / "old", self.path / "replaced"
        durable.make_folder(old / self.staged.name)
        _move_all(outgoing[::-1], self.target, old / self.staged.name)
        durable.move(old, replaced)
        try:
            durable.sync_folders(self.path)
            _move_all(incoming, self.staged, self.target)
        except OSError:  # A new file may be held for long. close() then puts the old ones back.
            arrived = [name for name in incoming[::-1] if not (self.staged / name).exists()]
            _move_all(arrived, self.target, self.staged)
            durable.move(replaced, old)
            durable.sync_folders(self.path)
            raise


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write. If the block succeeds, that file then takes the place of `file`."""
    workspace = Workspace(file.parent.resolve() / file.name)
    try:
        workspace.open()
        yield workspace.staged
        workspace.publish_file()
    finally:
        workspace.close()
