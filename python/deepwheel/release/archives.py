"""Reads archives into memory, within size limits. Nothing is ever unpacked to disk."""

from __future__ import annotations

import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from .errors import ReleaseError, trying_to

Files = dict[str, bytes]

MIB = 1 << 20
# DeepSpeed's sdist is 2.4 MB, and unpacks to 16 MB in 1,700 files.
MAX_ARCHIVE_BYTES = 64 * MIB
MAX_UNPACKED_BYTES = 256 * MIB
MAX_FILES = 20_000

DAMAGE = (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile, RuntimeError)


def too_large(what: str, limit: str) -> ReleaseError:
    return ReleaseError(f"{what} is past the limit of {limit}. Check that it is the right file.")


def join_within_limit(pieces: Iterable[bytes], what: str) -> bytes:
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) > MAX_ARCHIVE_BYTES:
            raise too_large(what, f"{MAX_ARCHIVE_BYTES // MIB} MiB")
    return bytes(data)


def read_file(path: Path) -> bytes:
    with trying_to("read", path), path.open("rb") as file:
        return join_within_limit(iter(lambda: file.read(MIB), b""), str(path))


def check_name(name: str, what: str) -> None:
    """Rejects an entry name that could lead outside the archive (path traversal)."""
    if "\\" in name or ":" in name or {"", ".", ".."} & set(name.split("/")):
        raise ReleaseError(
            f"{what} has an entry that leads out of the archive: {name!r}. Do not use this file."
        )


def _check_entry(name: str, files: Files, what: str) -> None:
    check_name(name, what)
    if len(files) >= MAX_FILES:
        raise too_large(what, f"{MAX_FILES} files")


def _check_unpacked(size: int, what: str) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise too_large(what, f"{MAX_UNPACKED_BYTES // MIB} MiB unpacked")


def damaged(what: str, error: object) -> ReleaseError:
    return ReleaseError(f"{what} is damaged, or is another kind of file ({error}). Get it again.")


def read_tar(data: bytes, what: str) -> Files:
    files: Files = {}
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_UNPACKED_BYTES + 1)
        _check_unpacked(len(plain), what)
        with tarfile.open(fileobj=io.BytesIO(plain), mode="r:") as archive:
            for member in archive:
                _check_entry(member.name, files, what)
                if member.isreg() and not member.issparse():
                    start = member.offset_data
                    files[member.name] = plain[start : start + member.size]
                elif not member.isdir():
                    raise ReleaseError(
                        f"{what} has a link or special file, {member.name!r}. Do not use this file."
                    )
    except DAMAGE as error:
        raise damaged(what, error) from error
    return files


def read_zip(data: bytes, what: str) -> Files:
    files: Files = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            _check_unpacked(sum(member.file_size for member in members), what)
            for member in members:
                _check_entry(member.orig_filename, files, what)
                with archive.open(member) as file:
                    files[member.filename] = file.read(member.file_size + 1)
    except DAMAGE as error:
        raise damaged(what, error) from error
    return files


def inside(files: Files, folder: str) -> Files:
    """Returns the files under `folder`, with names relative to it."""
    prefix = f"{folder}/"
    return {name[len(prefix) :]: data for name, data in files.items() if name.startswith(prefix)}
