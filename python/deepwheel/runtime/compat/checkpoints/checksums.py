"""Records what a save wrote, and finds the files that have been damaged since.

A zip file, which is torch's usual format, holds a CRC-32 of each of its parts, whoever wrote it.
We add the save's id as its comment. Other files have their size and CRC-32 in the manifest.
"""

from __future__ import annotations

import json
import os
import struct
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import torch

from ...native.files.checksums import crc32
from . import durable, layout

Record = dict[str, int]  # a file's size and crc32; empty if the file holds its own

_STAMP = b"deepwheel save "
_ZIP_START, _PICKLE_START = b"PK\x03\x04", b"\x80"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # the signature, and the lengths of two fields
_FOLDER_FLAG = 0x10
_UNREADABLE_FLAGS = 0x2061  # encrypted or patched
_CHUNK = 1 << 20  # It stays in the processor's cache between the read and the CRC.
READERS = 4  # threads for one file. They wait for the disk too, so two cores have use for them.


class DamagedCheckpointError(ValueError):
    """A checkpoint's file is not as it was saved."""


def damaged(path: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{path} is damaged: {reason}. Copy it again from a backup, or load an earlier checkpoint."
    )


def _chunks(file: Any, size: int) -> Iterator[torch.Tensor]:
    memory = bytearray(max(1, min(size, _CHUNK)))
    values, view = torch.frombuffer(memory, dtype=torch.uint8), memoryview(memory)
    while size and (count := file.readinto(view[:size])):
        size -= count
        yield values if count == len(memory) else values[:count]


def _crc_of(file: IO[bytes], size: int, copy: IO[bytes] | None = None) -> int:
    crc = 0
    for chunk in _chunks(file, size):
        crc = crc32(chunk, crc)
        if copy:
            copy.write(chunk.numpy().data)
    return crc


def _measure(path: Path, copy: IO[bytes] | None = None) -> Record:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return {"size": size, "crc32": _crc_of(file, size, copy)}


def copy_file(source: Path, destination: Path) -> Record:
    with durable.EagerFile(destination) as copy:
        return _measure(source, copy)


def _starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def is_zip(path: Path) -> bool:
    return _starts_with(path, _ZIP_START)


def _has_crcs(parts: list[zipfile.ZipInfo]) -> bool:
    return any(part.CRC for part in parts)  # torch can be told to write none.


def seal(path: Path, save_id: str) -> Record:
    """Marks a file that torch has just written as part of a save, and returns its record."""
    if not is_zip(path):
        return _measure(path)
    comment = _STAMP + save_id.encode()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)  # A zip file ends with the length of its comment.
        file.write(struct.pack("<H", len(comment)) + comment)
    with zipfile.ZipFile(path) as archive:
        return {} if _has_crcs(archive.infolist()) else _measure(path)


def start_of(file: IO[bytes], part: zipfile.ZipInfo) -> int:
    """Returns the offset of a part's data. Raises if the header before it is damaged."""
    file.seek(max(0, part.header_offset))
    header = file.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
    signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    name = part.orig_filename.encode("utf-8" if part.flag_bits & 0x800 else "cp437")
    # torch gives uninitialized memory for a part that is marked as a folder.
    is_false_folder = part.external_attr & _FOLDER_FLAG and not part.is_dir()
    is_odd = is_false_folder or part.flag_bits & _UNREADABLE_FLAGS
    if signature != _ZIP_START or file.read(name_length) != name or is_odd:
        raise damaged(Path(file.name), f"the header of its part {part.filename} is wrong")
    return file.tell() + int(extra_length)


def _check_parts(path: Path, parts: list[zipfile.ZipInfo], has_crcs: bool) -> None:
    with path.open("rb") as file:
        for part in parts:
            file.seek(start_of(file, part))
            if has_crcs and _crc_of(file, part.file_size) != part.CRC:
                raise damaged(path, f"its part {part.filename} does not match its checksum")


def _check_zip(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            parts, comment = archive.infolist(), archive.comment
            if any(part.compress_type for part in parts):  # Someone has repacked it.
                if name := archive.testzip():
                    raise zipfile.BadZipFile(f"its part {name} does not match its checksum")
                parts = []
        with path.open("rb") as file:
            torch._C.PyTorchFileReader(file)  # It is stricter about the directory.
    except Exception as error:  # zipfile has many errors for nonsense.
        raise damaged(path, f"it is cut short or overwritten ({error!s:.100})") from None
    has_crcs = _has_crcs(parts)
    parts.sort(key=lambda part: part.file_size, reverse=True)
    readers = min(READERS, path.stat().st_size // (16 * _CHUNK) + 1)
    with ThreadPoolExecutor(readers) as pool:
        shares = [parts[first::readers] for first in range(readers)]
        list(pool.map(lambda share: _check_parts(path, share, has_crcs), shares))
    return comment.removeprefix(_STAMP).decode("latin-1") if comment.startswith(_STAMP) else None


def check(path: Path, record: Record | None = None) -> str | None:
    """Raises if the file is damaged. Returns the id of the save that wrote it, if it names one."""
    save_id, is_pickle = None, path.suffix != ".swp"
    if is_pickle and is_zip(path):
        if not (save_id := _check_zip(path)):
            return None  # It has been saved anew, so the record is another file's.
    elif is_pickle and not _starts_with(path, _PICKLE_START):
        raise damaged(path, "it does not begin as a file of torch.save does")
    if record and (size := path.stat().st_size) != record["size"]:
        raise damaged(path, f"it has {size} bytes, not {record['size']}")
    if record and _measure(path) != record:
        raise damaged(path, f"it does not match its checksum in {layout.MANIFEST}")
    return save_id


def write_manifest(folder: Path, save_id: str, records: dict[str, Record]) -> Path:
    manifest = {"format": 1, "save": save_id, "files": dict(sorted(records.items()))}
    (path := folder / layout.MANIFEST).write_bytes(json.dumps(manifest, indent=1).encode())
    return path


def read_manifest(folder: Path) -> tuple[str | None, dict[str, Record]]:
    """Returns the save's id and each file's record, or nothing if the folder has no manifest."""
    if not (path := folder / layout.MANIFEST).exists():
        return None, {}
    try:
        manifest = json.loads(path.read_bytes())
        return str(manifest["save"]), {
            name: {key: int(record[key]) for key in ("size", "crc32") if record}
            for name, record in manifest["files"].items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DamagedCheckpointError(
            f"{path} is damaged: {error!r}. Delete it to load the checkpoint with fewer checks."
        ) from None
