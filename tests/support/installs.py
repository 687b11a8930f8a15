"""Other DeepSpeeds and packages than those installed, as folders to put first on the path."""

import shutil
import sys
import tarfile
import zipfile

import pytest

from tools import release, wheels, wine
from tools.once import once
from tools.paths import BUILD
from tools.targets import find_target

from .processes import run

NEWEST, OLDEST = wheels.RELEASES[0].version, wheels.RELEASES[-1].version
OLDEST_WITH_LINEAR = "0.16.7"  # of the usual releases, the first with deepspeed.linear
PEFT = "peft==0.22.0"
VERSIONS = [release.version for release in wheels.RELEASES]
# Each release that a run uses costs a wheel, so the ordinary run keeps to these where it can.
USUAL = [NEWEST, "0.20.3", "0.17.5", "0.17.1", "0.16.7", "0.14.0", "0.13.1", "0.12.6", OLDEST]


def versions(mark_of_the_rest):
    """Parametrizes a test by release, with a mark on all but the newest and the oldest."""
    ends = (NEWEST, OLDEST)
    cases = [
        pytest.param(each, marks=() if each in ends else mark_of_the_rest) for each in VERSIONS
    ]
    return pytest.mark.parametrize("version", cases)


def _empty_folder(name):
    folder = BUILD / "installs" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def our_wheel(version, target=None):
    return _unpacked(version, target or find_target())


@once
def _unpacked(version, target):
    folder = _empty_folder(f"{version}-{target.name}")
    with zipfile.ZipFile(wheels.deepspeed_wheel(target, version)) as wheel:
        wheel.extractall(folder)
    return folder


@once
def whole_release():
    """Returns a folder with all that `dev.py release` writes."""
    folder = _empty_folder("release")
    release.release(folder)
    return folder


@once
def packages(name, *requirements):
    """Installs packages and what they need, but for torch, into a folder that later runs reuse."""
    folder = BUILD / "installs" / name
    ready, overrides = folder / "requirements.txt", folder / "overrides.txt"
    if not ready.exists() or ready.read_text() != "\n".join(requirements):
        install = ("pip", "install", "--python", sys.executable, "--target", _empty_folder(name))
        overrides.write_text("torch; sys_platform == 'never'")
        run(sys.executable, "-m", "uv", *install, "--overrides", overrides, *requirements)
        ready.write_text("\n".join(requirements))
    return folder


def for_windows(name, *requirements):
    platform = (
        "--python-platform=x86_64-pc-windows-msvc",
        f"--python-version={wine.PYTHON_VERSION}",
    )
    return packages(name, *platform, *requirements)


def alone(*requirements):
    """Installs packages with nothing that they need, to use the environment's own."""
    return packages(requirements[0].replace("==", "-"), "--no-deps", *requirements)


def transformers(version):
    # Release 4 imports `kernels` if it is there, and today's does not fit it.
    wanted = [f"transformers=={version}", *["kernels==0.4.4"] * version.startswith("4.")]
    return packages(f"transformers-{version}", *wanted)


@once
def checkout(version):
    """Unpacks the sdist, which has op_builder and accelerator beside the package."""
    folder = _empty_folder(f"{version}-source")
    with tarfile.open(wheels.sdist(version)) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"deepspeed-{version}"


@once
def stock(version):
    """Returns a folder with stock DeepSpeed, as a plain `pip install` leaves it."""
    folder = _empty_folder(f"{version}-stock")
    shutil.copytree(checkout(version) / "deepspeed", folder / "deepspeed")
    return folder
