"""Other DeepSpeeds than the installed one, as folders to put first on the path."""

import functools
import shutil
import tarfile
import zipfile

from tools import wheels
from tools.paths import BUILD
from tools.targets import find_target

NEWEST, OLDEST = wheels.RELEASES[0].version, wheels.RELEASES[-1].version
VERSIONS = [release.version for release in wheels.RELEASES]


def _empty_folder(name):
    folder = BUILD / "installs" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


@functools.cache
def our_wheel(version, target=None):
    target = target or find_target()
    folder = _empty_folder(f"{version}-{target.name}")
    with zipfile.ZipFile(wheels.deepspeed_wheel(target, version)) as wheel:
        wheel.extractall(folder)
    return folder


@functools.cache
def checkout(version):
    """The sdist, with op_builder and accelerator beside the package."""
    folder = _empty_folder(f"{version}-source")
    with tarfile.open(wheels.sdist(version)) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"deepspeed-{version}"


@functools.cache
def stock(version):
    """The package as a plain `pip install` leaves it."""
    folder = _empty_folder(f"{version}-stock")
    shutil.copytree(checkout(version) / "deepspeed", folder / "deepspeed")
    return folder
