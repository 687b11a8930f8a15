"""Checks the table of NVIDIA's libraries against the wheels that NVIDIA and PyTorch publish."""

import functools
import os
import posixpath
from concurrent.futures import ThreadPoolExecutor
from email.parser import HeaderParser
from fnmatch import fnmatchcase

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from remotezip import RemoteZip
from unearth import PackageFinder

from deepwheel.release import pip_config
from deepwheel.runtime.nvidia import libraries
from deepwheel.runtime.nvidia.libraries import LIBRARIES, LINUX


@functools.cache
def published(package):
    finder = PackageFinder(index_urls=pip_config.read().index_urls, ignore_compatibility=True)
    links = [each.link for each in finder.find_all_packages(package) if each.link.is_wheel]
    return sorted(links, key=lambda link: parse_wheel_filename(link.filename)[1])


def wheels_of(package, versions, platform):
    return [
        link
        for link in published(package)
        if parse_wheel_filename(link.filename)[1] in SpecifierSet(versions, prereleases=False)
        and platform in link.filename
        and "macos" not in link.filename
    ]


def faults_of(library):
    for platform in ("x86_64", "aarch64") if library.system == LINUX else ("win_amd64",):
        found = wheels_of(library.package, library.versions, platform)
        if bool(found) != (library.has_arm or platform != "aarch64"):
            yield f"{library.requirement}: {len(found)} wheels for {platform}"
        # Only the first is safe from tomorrow's releases.
        for link in found if os.environ.get("ALL_RELEASES") else found[:1]:
            with RemoteZip(link.url_without_fragment) as archive:  # It reads just the listing.
                paths = [posixpath.split(name) for name in archive.namelist()]
            names = [name for folder, name in paths if folder in library.folders]
            for pattern in library.files:
                if not any(fnmatchcase(name, pattern) for name in names):
                    yield f"{link.filename} has no {pattern} in {library.folders}"


@pytest.mark.parametrize("component", sorted({each.component for each in LIBRARIES}))
@pytest.mark.slow(group="packaging")
def test_the_real_wheels_have_these_files_in_these_folders(component):
    rows = [each for each in LIBRARIES if each.component == component and each.folders]
    with ThreadPoolExecutor(4) as pool:
        assert [
            fault for found in pool.map(lambda row: list(faults_of(row)), rows) for fault in found
        ] == []


def pins_of(package, versions, extras=("",)):
    with RemoteZip(wheels_of(package, versions, "")[-1].url_without_fragment) as archive:
        [name] = [each for each in archive.namelist() if each.endswith(".dist-info/METADATA")]
        lines = HeaderParser().parsestr(archive.read(name).decode()).get_all("Requires-Dist")
    linux = {"platform_system": "Linux", "sys_platform": "linux", "platform_machine": "x86_64"}
    for each in map(Requirement, lines):
        if each.marker and not any(each.marker.evaluate({**linux, "extra": e}) for e in extras):
            continue
        if each.name == "cuda-toolkit":
            yield from pins_of(each.name, str(each.specifier), each.extras)
        elif each.name.startswith("nvidia-"):
            [lowest] = [part.version for part in each.specifier if part.operator in ("==", ">=")]
            yield each.name, lowest.removesuffix(".*")


@pytest.mark.parametrize("torch", ["2.1.2", "2.4.1", "2.7.1", "2.9.1", "2.11.0", "2.16.0"])
@pytest.mark.slow(group="packaging")
def test_no_range_fights_a_pin_of_torchs(torch):
    pins = dict(pins_of("torch", f"=={torch}"))
    assert len(pins) > 10
    for name, version in pins.items():
        ranges = [
            each.versions for each in LIBRARIES if (each.package, each.system) == (name, LINUX)
        ]
        assert any(version in SpecifierSet(each) for each in ranges), (name, version)


def test_a_file_has_one_row_in_each_cuda():
    for library in LIBRARIES:
        for file in (pattern.replace("*", "x") for pattern in library.files):
            assert [each for each in libraries.holding(file) if each.cuda == library.cuda] == [
                library
            ]
            assert libraries.is_nvidias(file)


@pytest.mark.parametrize("file", ["libcurl.so.4", "libcups.so.2", "libnvme.so.1", "libcurses.so"])
def test_others_libraries_are_not_taken_for_nvidias(file):
    assert not libraries.is_nvidias(file)
    assert not libraries.is_the_drivers(file)
