"""Lists the DeepSpeed releases, platforms and Python versions that we make wheels for."""

from __future__ import annotations

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from .errors import ReleaseError


@dataclass(frozen=True)
class Release:
    version: str
    sha256: str | None = None  # of its sdist; the index's counts for a release that is not listed

    @property
    def is_listed(self) -> bool:
        return self.sha256 is not None

    @property
    def sdist_name(self) -> str:
        return f"deepspeed-{self.version}.tar.gz"


# Newest first.
RELEASES = (
    Release("0.20.4", "28e2d1458830c52507d8ffdb4fc315e8eef9d93e9ae981f68269efaeebdf0e75"),
    Release("0.20.3", "b6a69c34d728f1dca755a55607147f3a27704bc1016d6fdb377c6ee4dcfb6130"),
    Release("0.17.5", "277c9e267b9e917c98ed84aa94e695c6a0e506c859ae583d0cc6a3d2e2fd9feb"),
    Release("0.17.1", "6d6e21796982b9e024f489e1c211666cc6c0be6e344751368610b9d2da285d6e"),
    Release("0.16.7", "2a56eee6ad7b82decf37bb6ad8ec5e16dad96b647d79854132c715d42a78bd85"),
    Release("0.14.0", "8a140b693f999776637ef004511243479795f6d3da2e3f92c1d508b756183917"),
    Release("0.13.1", "bd64071e6c88fde58fcd30eb74fc11a0670c5d695beb0b44e58da1cc446d6755"),
    Release("0.12.6", "69ea07c65ef6414f9cd67746672f1c23b4b629dc14c9177de103ac0c5b2e0ce4"),
    Release("0.11.2", "6d6f716882a3a92ebea37aaeec05a063dc0fe1445d3ab2fc2b603ba87a8a2300"),
)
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
    try:
        wanted = Version(typed)
    except InvalidVersion:
        wanted = Version("0")
    if listed := [each for each in RELEASES if Version(each.version) == wanted]:
        return listed[0]
    # 0.17 could mean 0.17.0, or the newest of its series.
    if wanted < Version(RELEASES[-1].version) or len(wanted.release) < 3:
        raise ReleaseError(
            f"DeepSpeed {version!r} is not a supported release. Choose one of {VERSIONS}, or give "
            f"the whole number of another after {RELEASES[-1].version}."
        )
    return Release(wanted.public)
