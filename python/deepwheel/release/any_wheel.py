"""Opens and validates third-party wheels. They are streamed, since some are gigabytes."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path

from installer.exceptions import InstallerError
from installer.records import parse_record_file
from installer.sources import WheelFile
from packaging.utils import NormalizedName, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from . import archives, paths
from .errors import ReleaseError

GIB = 1024 * archives.MIB
# The largest CUDA builds of torch are 3.5 GB, and unpack to 8 GB in 13,000 files.
MAX_UNPACKED_BYTES = 16 * GIB
MAX_FILES = 200_000
MAX_TEXT_BYTES = 64 * archives.MIB  # METADATA and RECORD, which are read whole

_DAMAGE = (*archives.DAMAGE, InstallerError, KeyError, ValueError)


@dataclass(frozen=True)
class AnyWheel:
    """An open wheel whose file name, entry names and metadata have been checked."""

    path: Path
    archive: zipfile.ZipFile
    project: NormalizedName
    version: Version
    platforms: frozenset[str]
    dist_info: str
    metadata: bytes

    @property
    def fields(self) -> Message:
        return HeaderParser().parsestr(self.metadata.decode())

    def check_record(self) -> None:
        """Verifies every file against RECORD, so that a new RECORD cannot hide damage."""
        source = WheelFile(self.archive)
        try:
            source.validate_record()
            for name, _, _ in parse_record_file(source.read_dist_info("RECORD").splitlines()):
                if not name.endswith("/"):
                    self.archive.getinfo(name)
        except _DAMAGE as error:
            first = getattr(error, "issues", [error])[0]
            raise archives.damaged(str(self.path), first) from error

    def check_contents(self) -> None:
        """Verifies every file against the zip archive's own checksum."""
        try:
            if name := self.archive.testzip():
                raise ValueError(f"{name!r} has the wrong checksum")
        except _DAMAGE as error:
            raise archives.damaged(str(self.path), error) from error


def _check_entries(archive: zipfile.ZipFile, what: str) -> None:
    members = archive.infolist()
    if len(members) > MAX_FILES:
        raise archives.too_large(what, f"{MAX_FILES} files")
    if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise archives.too_large(what, f"{MAX_UNPACKED_BYTES // GIB} GiB unpacked")
    for member in members:
        archives.check_name(member.orig_filename.removesuffix("/"), what)
        if member.filename.endswith(("/METADATA", "/RECORD")) and member.file_size > MAX_TEXT_BYTES:
            raise archives.too_large(what, f"{MAX_TEXT_BYTES // archives.MIB} MiB of metadata")
        if not member.is_dir() and archive.getinfo(member.filename) is not member:
            raise ValueError(f"it has {member.filename!r} twice")


def _describe(path: Path, archive: zipfile.ZipFile) -> AnyWheel:
    _check_entries(archive, str(path))
    try:
        project, version, _, tags = parse_wheel_filename(path.name)
    except ValueError as error:
        raise ReleaseError(
            f"{path} is not named as a wheel must be ({error}). Give it back its first name."
        ) from error
    dist_info = WheelFile(archive).dist_info_dir
    metadata = archive.read(f"{dist_info}/METADATA")
    platforms = frozenset(tag.platform for tag in tags)
    wheel = AnyWheel(path, archive, project, version, platforms, dist_info, metadata)
    said = (wheel.fields.get("Name", "").strip(), wheel.fields.get("Version", ""))
    if (canonicalize_name(said[0]), Version(said[1])) != (project, version):
        raise ReleaseError(f"{path} holds {' '.join(said)!r}. Give it back its first name.")
    return wheel


@contextmanager
def open_wheel(path: Path) -> Iterator[AnyWheel]:
    paths.require_file(path)
    if path.stat().st_size > MAX_UNPACKED_BYTES:
        raise archives.too_large(str(path), f"{MAX_UNPACKED_BYTES // GIB} GiB")
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise archives.damaged(str(path), error) from error
    with archive:
        try:
            wheel = _describe(path, archive)
        except _DAMAGE as error:
            raise archives.damaged(str(path), error) from error
        yield wheel
