"""Lists the DeepSpeed releases, platforms and Python versions that we make wheels for."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from .checksums import CHECKSUMS
from .errors import ReleaseError


@dataclass(frozen=True)
class Release:
    version: str
    sha256: str | None = None  # of its sdist; the index's counts for an untried release

    @property
    def is_tried(self) -> bool:
        return self.sha256 is not None

    @property
    def sdist_name(self) -> str:
        return f"deepspeed-{self.version}.tar.gz"


TRIED = tuple(Release(*each) for each in CHECKSUMS.items())  # newest first
# The releases whose wheels we publish: the newest, and those that apps pin.
_LISTED = (
    *("0.20.4", "0.20.3", "0.19.9", "0.18.9", "0.18.4", "0.17.5", "0.17.1", "0.16.9", "0.16.7"),
    *("0.15.4", "0.14.5", "0.14.4", "0.14.0", "0.13.1", "0.12.6", "0.11.2"),
)
RELEASES = tuple(Release(version, CHECKSUMS[version]) for version in _LISTED)
VERSIONS = ", ".join(release.version for release in RELEASES)
PYTHONS = ("3.9", "3.10", "3.11", "3.12", "3.13", "3.14")


@dataclass(frozen=True)
class Platform:
    name: str  # as sysconfig spells it
    wheel_tag: str
    title: str
    runner: str  # of GitHub Actions


PLATFORMS = (
    Platform("win-amd64", "win_amd64", "Windows", "windows-latest"),
    Platform("linux-x86_64", "manylinux_2_17_x86_64", "Linux or WSL", "ubuntu-latest"),
    Platform("linux-aarch64", "manylinux_2_17_aarch64", "Linux on Arm", "ubuntu-24.04-arm"),
)


def find_release(version: str | None) -> Release:
    """Returns the release for a version as people type it, such as v0.17.5 or deepspeed==0.17.5."""
    typed = (version or "newest").strip().lower().removeprefix("deepspeed").lstrip("=- ")
    if typed in ("newest", "latest"):
        return RELEASES[0]
    oldest = TRIED[-1].version
    try:
        wanted = Version(typed)
    except InvalidVersion:
        wanted = None
    if wanted and wanted < Version(oldest) and wanted.release != Version(oldest).release[:2]:
        raise ReleaseError(
            f"DeepSpeed {wanted} is older than any that deepwheel supports. Pin "
            f"deepspeed=={oldest} in the app instead, and run `deepwheel install {oldest}`."
        )
    # 0.17 could mean 0.17.0, or the newest of its series.
    if wanted is None or len(wanted.release) < 3:
        raise ReleaseError(
            f"DeepSpeed {version!r} is not a supported release. Choose one of {VERSIONS}, or give "
            f"the whole number of another after {oldest}."
        )
    public = Version(wanted.public)
    return next((each for each in TRIED if Version(each.version) == public), Release(wanted.public))
