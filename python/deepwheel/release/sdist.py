"""Gets a DeepSpeed sdist, and verifies it against its pinned checksum or else the index's."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

from . import archives
from .download import download, published_sha256
from .errors import ReleaseError
from .matrix import TRIED, Release, as_range, find_release


@dataclass(frozen=True)
class Sdist:
    release: Release
    files: archives.Files  # with names relative to the archive's top folder


def get_sdist(version: str | None, path: Path | None) -> Sdist:
    """Reads or downloads an sdist, and verifies its checksum.

    A file may be any supported release that fits the version or range.
    """
    release = find_release(version)
    expected = release.sha256 or published_sha256(release)
    data = archives.read_file(path) if path else download(release)
    what = str(path) if path else f"The downloaded {release.sdist_name}"
    digest = hashlib.sha256(data).hexdigest()
    actual = next((each for each in TRIED if each.sha256 == digest), None)
    if not release.is_tried and digest == expected:
        actual = release
    if actual is None:
        raise ReleaseError(
            f"{what} has the wrong checksum: its SHA-256 is {digest} ({len(data)} bytes), but "
            f"DeepSpeed {release.version}'s is {expected}. It is incomplete, altered or another "
            "release. Name its version, or get it again from PyPI and pass --sdist FILE."
        )
    if actual != release and not (path and actual.version in as_range(version)):
        raise ReleaseError(
            f"{what} is DeepSpeed {actual.version}, not {release.version}. Ask for that version."
        )
    files = archives.read_tar(data, what)
    return Sdist(actual, archives.inside(files, f"deepspeed-{actual.version}"))
