"""The DeepSpeed releases that we make wheels for."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from .errors import ReleaseError


@dataclass(frozen=True)
class Release:
    version: str
    sha256: str  # of its sdist
    undeclared: tuple[str, ...] = ()  # what it imports without requiring it

    @property
    def sdist_name(self) -> str:
        return f"deepspeed-{self.version}.tar.gz"


# Newest first.
RELEASES = (
    Release("0.20.3", "b6a69c34d728f1dca755a55607147f3a27704bc1016d6fdb377c6ee4dcfb6130"),
    Release(
        "0.17.5",
        "277c9e267b9e917c98ed84aa94e695c6a0e506c859ae583d0cc6a3d2e2fd9feb",
        undeclared=("setuptools",),  # for distutils, which Python 3.12 dropped
    ),
)
VERSIONS = ", ".join(release.version for release in RELEASES)


def find_release(version: str | None) -> Release:
    """Takes a version as people type it, such as v0.17.5 or deepspeed==0.17.5."""
    typed = (version or "newest").strip().lower().removeprefix("deepspeed").lstrip("=- ")
    if typed in ("newest", "latest"):
        return RELEASES[0]
    try:
        return next(each for each in RELEASES if Version(each.version) == Version(typed))
    except (InvalidVersion, StopIteration):
        raise ReleaseError(
            f"DeepSpeed {version!r} is not a supported release. Choose one of {VERSIONS}."
        ) from None
