"""Reads the large tensors of a zip file of torch.save on several threads.

torch reads each on one thread, and spends most of that time on page faults.
"""

from __future__ import annotations

import ctypes
import sys
import zipfile
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...native.memory import empty
from . import checksums

LARGE = 4 << 20  # bytes; torch reads the smaller ones


def _large_parts(path: Path) -> dict[str, zipfile.ZipInfo]:
    """Returns the parts that hold a large storage just as it lies in memory, by its key."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        parts = {part.filename.partition("/")[2]: part for part in archive.infolist()}
        if order := parts.get("byteorder"):
            file.seek(checksums.start_of(file, order))  # zipfile would insist on a CRC.
            if file.read(order.file_size) != sys.byteorder.encode():
                return {}
    return {
        name.removeprefix("data/"): part
        for name, part in parts.items()
        if name.startswith("data/") and part.file_size >= LARGE and not part.compress_type
    }


class StorageReader:
    """Serves one load of a file that has been checked."""

    def __init__(self, path: Path, map_location: Any, pool: Executor) -> None:
        self._path, self._pool, self._parts = path, pool, _large_parts(path)
        self._place = torch.serialization._get_restore_location(map_location)  # type: ignore[no-untyped-call]

    def _read_share(self, part: zipfile.ZipInfo, memory: memoryview, number: int) -> None:
        start, end = (len(memory) * each // checksums.READERS for each in (number, number + 1))
        with self._path.open("rb") as file:
            file.seek(checksums.start_of(file, part) + start)
            if file.readinto(memory[start:end]) != end - start:
                raise checksums.damaged(self._path, f"its part {part.filename} is cut short")

    def _read(self, part: zipfile.ZipInfo) -> torch.UntypedStorage:
        memory = empty(part.file_size, torch.uint8)
        # numpy() would forbid resizing the storage for good.
        view = memoryview((ctypes.c_char * len(memory)).from_address(memory.data_ptr())).cast("B")
        view.obj.owner = memory  # type: ignore[attr-defined]  # for threads that outlast a Ctrl-C
        list(self._pool.map(partial(self._read_share, part, view), range(checksums.READERS)))
        return memory.untyped_storage()

    def around(self, otherwise: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Returns an unpickler's `persistent_load`, which leaves small storages to torch's."""
        loaded: dict[str, torch.UntypedStorage] = {}

        def persistent_load(saved_id: Any) -> Any:
            _, kind, key, location, count = saved_id
            dtype, part = getattr(kind, "dtype", torch.uint8), self._parts.get(key)
            if part is None or part.file_size != count * dtype.itemsize:
                return otherwise(saved_id)
            if key not in loaded:
                loaded[key] = self._place(self._read(part), location)
            return torch.TypedStorage(wrap_storage=loaded[key], dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]

        return persistent_load
