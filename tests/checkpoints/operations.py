"""Calls a function before each file operation of this process. Needs no torch."""

import contextlib
import os
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.truncate")
KILLED = signal.SIGTERM if sys.platform == "win32" else -signal.SIGKILL  # as an exit status
_watchers, _inside = [], threading.local()


def _notify(event, subject):
    if _watchers and not getattr(_inside, "is_busy", False):
        _inside.is_busy = True
        try:
            _watchers[0](event, subject)
        finally:
            _inside.is_busy = False


def _audit(event, arguments):
    if not _watchers or event not in _EVENTS or "__pycache__" in str(arguments[0]):
        return
    if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
        _notify(event, arguments[0])


sys.addaudithook(_audit)


@contextlib.contextmanager
def watched(watcher):
    """`watcher(event, subject)` runs before each change to a file or folder, and each fsync."""
    from _deepwheel.compat.checkpoints import durable  # Tests of a stock DeepSpeed import us too.

    real_sync, real_exchange = os.fsync, durable.exchange

    def sync(descriptor):
        _notify("fsync", descriptor)
        real_sync(descriptor)

    def exchange(first, second):
        _notify("os.rename", first)
        return real_exchange(first, second)

    _watchers.append(watcher)
    try:
        with mock.patch.object(os, "fsync", sync), mock.patch.object(durable, "exchange", exchange):
            yield
    finally:
        _watchers.clear()


class Fault:
    """Calls `strike` at one operation, and with `lasts` at all later ones too."""

    def __init__(self, at, strike, lasts=False):
        self._left, self._strike, self._lasts = at, strike, lasts
        self.has_struck = False

    def __call__(self, event, subject):
        self._left -= 1
        if self._left == -1 or (self._lasts and self.has_struck):
            self.has_struck = True
            self._strike()


def die():
    os.kill(os.getpid(), abs(KILLED))  # On Windows this is TerminateProcess.


def names_in(folder):
    return [each.name for each in Path(folder).iterdir()]


def contents(folder):
    """Returns each file's bytes and each folder's None, by relative path."""
    found = {}
    for parent, folders, files in os.walk(folder):
        found.update({Path(parent, name).relative_to(folder): None for name in folders})
        for path in (Path(parent, name) for name in files):
            with contextlib.suppress(FileNotFoundError):  # Another rank is at work.
                found[path.relative_to(folder)] = path.read_bytes() if path.stat().st_size else b""
    return found


def write_out(found, folder):
    folder.mkdir(parents=True)
    for name, data in found.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir(exist_ok=True) if data is None else (folder / name).write_bytes(data)
