"""Builds wheels from the checkout, in the development environment."""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from deepwheel.release.build import build
from deepwheel.release.download import download
from deepwheel.release.matrix import RELEASES, Release, find_release

from .environment import run
from .once import once
from .paths import BUILD, ROOT
from .targets import TARGETS, Target, find_target

WHEELS = BUILD / "wheels"


def sdist(version: str | None = None) -> Path:
    return _sdist(find_release(version))


@once
def _sdist(release: Release) -> Path:
    path = BUILD / "downloads" / release.sdist_name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".part")
        partial.write_bytes(download(release))
        partial.replace(path)
    return path


def _hatch(kind: str, folder: Path, **variables: str) -> Path:
    for earlier in folder.glob("deepwheel-*"):
        earlier.unlink()
    run(sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", folder, **variables)
    [built] = folder.glob("deepwheel-*")
    return built


@once
def runtime_wheel(target: Target) -> Path:
    return _hatch("wheel", WHEELS / target.name, DEEPWHEEL_TARGET=target.name)


@once
def source_archive() -> Path:
    return _hatch("sdist", WHEELS / "source")


def deepspeed_wheel(target: Target, version: str | None = None) -> Path:
    return _deepspeed_wheel(target, find_release(version).version)


@once
def _deepspeed_wheel(target: Target, version: str) -> Path:
    runtime = runtime_wheel(target)
    return build(version, folder=runtime.parent, runtime=runtime, sdist=sdist(version))


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py wheels")
    parser.add_argument("--install", action="store_true", help="install this platform's instead")
    if parser.parse_args().install:
        ours = runtime_wheel(find_target()), deepspeed_wheel(find_target())
        run(sys.executable, "-m", "pip", "install", "-q", "--force-reinstall", "--no-deps", *ours)
        return
    (ROOT / "dist").mkdir(exist_ok=True)
    for target in TARGETS.values():
        deepspeeds = [deepspeed_wheel(target, release.version) for release in RELEASES]
        for wheel in (runtime_wheel(target), *deepspeeds):
            print(shutil.copy(wheel, ROOT / "dist"))


if __name__ == "__main__":
    main()
