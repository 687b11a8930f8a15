"""Lists the DeepSpeed releases, platforms and Python versions that we make wheels for."""

from __future__ import annotations

import bisect
import re
from contextlib import suppress
from dataclasses import dataclass

from packaging.specifiers import InvalidSpecifier, Specifier, SpecifierSet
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


def without_labels(releases: SpecifierSet) -> SpecifierSet:
    """Returns a range without the labels of particular builds, such as +cu121."""
    return SpecifierSet(re.sub(r"\+[^,]*", "", str(releases)).replace("===", "=="))


def as_range(version: str | None) -> SpecifierSet:
    """Reads a version or a range as people type it, such as v0.17.5 or deepspeed>=0.18,<0.19."""
    typed = (version or "").strip().strip("'\"").lower().removeprefix("deepspeed").lstrip("- ")
    if typed in ("", "newest", "latest"):
        return SpecifierSet()
    with suppress(InvalidSpecifier):
        return without_labels(SpecifierSet(typed))
    with suppress(InvalidVersion):
        wanted, oldest = Version(typed.lstrip("=")), Version(TRIED[-1].version)
        # 0.17 could mean 0.17.0, or the newest of its series.
        if len(wanted.release) > 2 or wanted.release < oldest.release[:2]:
            return SpecifierSet(f"=={wanted.public}")
    raise ReleaseError(
        f"DeepSpeed {version!r} is not a supported release. Choose one of {VERSIONS}, give the "
        f'whole number of another after {TRIED[-1].version}, or give a range such as "<0.19".'
    )


def fitting(releases: SpecifierSet) -> list[Release]:
    """Returns the tried releases in a range, newest first."""
    return [each for each in TRIED if each.version in releases]


def nearest(releases: SpecifierSet) -> Release:
    """Returns the tried release that is fewest releases away from the bounds that it breaks."""
    versions = sorted(Version(each.version) for each in TRIED)

    def steps(index: int, bound: Specifier) -> float:
        allowed: list[float] = [at for at, each in enumerate(versions) if each in bound]
        gap = bisect.bisect_left(versions, Version(bound.version.removesuffix(".*"))) - 0.5
        return min(abs(index - at) for at in allowed or [gap])

    def distance(index: int) -> float:
        return sum(steps(index, each) for each in releases)

    return TRIED[-1 - min(range(len(versions)), key=distance)]


def find_release(version: str | None) -> Release:
    """Returns the newest tried release that fits a version or a range, or else one that it pins."""
    if found := fitting(releases := as_range(version)):
        return found[0]
    oldest = TRIED[-1].version
    for pin in (each.version for each in releases if each.operator == "=="):
        if "*" in pin or pin not in releases:
            continue
        if Version(pin) > Version(oldest):
            return Release(pin)
        raise ReleaseError(
            f"DeepSpeed {pin} is older than any that deepwheel supports. Pin "
            f"deepspeed=={oldest} in the app instead, and run `deepwheel install {oldest}`."
        )
    raise ReleaseError(
        f"No release that deepwheel has tried fits deepspeed{releases}. The nearest is "
        f"{nearest(releases).version}. Change the requirement to allow that one."
    )
