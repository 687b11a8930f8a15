"""One save of a checkpoint by all the ranks, from its first file to `latest`."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from ..locks import Lock
from . import checksums, durable, layout, ranks
from .workspace import Workspace, clear_leftovers, replacing

_NO_ROOM = "Free some space or choose another disk. The old files stay until the new are complete."
_NO_RIGHT = "Check its permissions, and that no other program has it open."
_REMEDIES: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_ROOM),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), _NO_RIGHT),
    **dict.fromkeys((errno.EEXIST, errno.ENOTDIR), "A file is where a folder must be."),
    errno.EBUSY: "Give each job a folder or a tag of its own.",
}


class SaveError(OSError, RuntimeError):
    """A save failed. torch raises RuntimeError for that, and its callers catch it."""

    def __str__(self) -> str:
        return str(self.strerror)


@contextlib.contextmanager
def explaining(target: Path) -> Iterator[None]:
    """Turns a failure of the disk into an error that names the target, the cause and the remedy."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # torch's zip writer answers a failed write with an error of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        if isinstance(error, SaveError) or not isinstance(cause, OSError):
            raise
        reason = cause.strerror
        if isinstance(cause, RuntimeError) and cause.errno:  # The file engine's text has more.
            reason = os.strerror(cause.errno)
        where = f" ({cause.filename})" if cause.filename else ""
        remedy = _REMEDIES.get(cause.errno, "Check the disk, and save again.")
        message = f"Could not save {target}: {reason or cause}{where}. {remedy}"
        raise SaveError(cause.errno, message) from error


def _workspace_for(save_dir: Path, tag: str) -> Workspace:
    """Chooses a place from which the files can be renamed into the tag's folder."""
    folder = (save_dir / tag).resolve()
    is_elsewhere = save_dir not in folder.parents or os.path.ismount(folder)
    return Workspace(folder, is_inside=is_elsewhere and (folder.is_dir() or folder == save_dir))


class Transaction:
    """Each rank writes its files into `workspace.staged`, and one rank on each disk publishes them.

    The ranks report to that leader through files, so that a thread can finish the save.
    """

    def __init__(self, save_dir: str, tag: str, *, save_latest: bool, is_decoupled: bool) -> None:
        self._save_dir = Path(save_dir).resolve()
        self._latest = layout.encode_tag(tag) if save_latest else None
        self._is_decoupled = is_decoupled
        self.workspace = _workspace_for(self._save_dir, tag)
        self._id, self._rank = ranks.gather(secrets.token_hex(8))[0], ranks.own()
        self._members: list[int] = []  # Only a leader has any.
        self._writing: Lock | None = None
        self._records: dict[str, checksums.Record] = {}
        self._failure: BaseException | None = None

    def _file_of(self, rank: int, kind: str) -> Path:
        return self.workspace.path / f"{self._id}-{rank}.{kind}"

    def _lead(self) -> None:
        clear_leftovers(self._save_dir)
        self.workspace.open()
        self.workspace.make_staged_folder()
        if self._is_decoupled:
            self.workspace.share_folder()
        self._file_of(self._rank, "leader").touch()

    def _join(self, leader: int) -> bool:
        for folder in (self.workspace.path.parent, self.workspace.path):
            layout.names_in(folder)  # It makes NFS forget that a name was missing.
        if is_seen := self._file_of(leader, "leader").exists():
            self._writing = Lock(self._file_of(self._rank, "lock"))
        return is_seen

    def begin(self) -> None:
        """Finds the ranks that share a folder, and opens its workspace. All ranks must call it."""
        waiting = list(range(ranks.count()))
        while waiting:
            leader, is_waiting = waiting[0], self._rank in waiting
            self._together(self._lead if self._rank == leader else lambda: None)
            joined = self._together(lambda: is_waiting and self._join(leader))  # noqa: B023
            if not joined[leader]:
                raise SaveError(errno.ENOENT, f"Another program removed {self.workspace.path}.")
            if self._rank == leader:
                self._members = [rank for rank in waiting if joined[rank]]
            waiting = [rank for rank in waiting if not joined[rank]]

    def _together(self, work: Callable[[], object]) -> list[object]:
        return ranks.together(explaining(self.workspace.target)(work))

    def attempt(self, work: Callable[[], object]) -> None:
        """Keeps a failure for finish(), since the other ranks expect this one at their barriers."""
        if self._failure is None:
            try:
                with explaining(self.workspace.target):
                    work()
            except BaseException as error:
                self._failure = error

    def _note(self, path: Path, record: checksums.Record) -> None:
        durable.sync_file(path)
        self._records[path.relative_to(self.workspace.staged).as_posix()] = record

    def add(self, path: Path) -> None:
        """Takes in a file that torch has written."""
        self._note(path, checksums.seal(path, self._id))

    def add_copy(self, source: Path, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._note(path, checksums.copy_file(source, path))

    def report(self) -> None:
        """Tells the leader that this rank has written its files, or raises why it has not."""
        records = json.dumps(self._records).encode()
        self.attempt(lambda: self._file_of(self._rank, "json").write_bytes(records))
        self._stop_writing()
        if self._failure:
            raise self._failure

    def _stop_writing(self) -> None:
        lock, self._writing = self._writing, None
        if lock:
            lock.release()

    def _records_of(self, rank: int) -> dict[str, checksums.Record]:
        Lock(self._file_of(rank, "lock")).release()  # It waits until that rank is done, or dead.
        try:
            return dict(json.loads(self._file_of(rank, "json").read_bytes()))
        except (FileNotFoundError, ValueError):
            raise OSError(errno.EIO, f"Rank {rank} did not write its files") from None

    def _write_beside(self, name: str, content: bytes) -> None:
        with replacing(self._save_dir / name) as path:
            path.write_bytes(content)
            if name.endswith(".py"):
                with contextlib.suppress(PermissionError):
                    path.chmod(path.stat().st_mode | 0o100)

    def publish(self) -> None:
        """On a leader, puts the checkpoint in place once its members have reported."""
        if not self._members:
            return
        staged = self.workspace.staged
        with explaining(self.workspace.target):
            records = {k: v for rank in self._members for k, v in self._records_of(rank).items()}
            durable.sync_file(checksums.write_manifest(staged, self._id, records))
            for script in staged.parent.glob("*.py"):
                old, content = self._save_dir / script.name, script.read_bytes()
                if script != staged and not (old.is_file() and old.read_bytes() == content):
                    self._write_beside(script.name, content)
            self.workspace.publish_folder()

    def name_as_latest(self) -> None:
        if self._members and self._latest is not None:
            with explaining(self._save_dir / "latest"):
                self._write_beside("latest", self._latest)

    def close(self) -> None:
        self._stop_writing()
        self.workspace.close()
