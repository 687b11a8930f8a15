"""Decides what `deepwheel link` changes in a wheel. It does no disk I/O."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..runtime.nvidia import libraries
from ..runtime.nvidia.libraries import CUDA_MAJORS, LINUX, Library
from .binaries import Binary
from .errors import ReleaseError


@dataclass
class Plan:
    """The changes to make to a wheel, and notes for the user."""

    requirements: list[str] = field(default_factory=list)  # to add
    search_paths: dict[str, list[str]] = field(default_factory=dict)  # each changed file's RPATH
    notes: list[str] = field(default_factory=list)


def cuda_major(typed: str | int) -> int:
    """Parses a CUDA major version from text such as 12, 12.8, cu12, cu128 or CUDA 12."""
    match = re.fullmatch(r"(?:cu|cuda)?[ -]?(\d\d)(?:\d|(?:\.[\dx]+)*)", str(typed).strip().lower())
    if not match or int(match[1]) not in CUDA_MAJORS:
        choices = ", ".join(map(str, CUDA_MAJORS))
        raise ReleaseError(f"--cuda is {typed!r}. Give one of {choices}.")
    return int(match[1])


def _library_for(file: str, user: str, cuda: int) -> Library:
    holders = libraries.holding(file)
    if fitting := [each for each in holders if each.cuda == cuda]:
        return fitting[0]
    if holders:
        majors = " or ".join(sorted({str(each.cuda) for each in holders}))
        raise ReleaseError(
            f"{user} needs {file}, which is from CUDA {majors}, not {cuda}. "
            f"Pass --cuda {majors}, or build it again with CUDA {cuda}."
        )
    raise ReleaseError(
        f"{user} needs {file}, an NVIDIA library that deepwheel knows no package for. Put that "
        "file into the wheel, or add its package to deepwheel's runtime/nvidia/libraries.py."
    )


def _is_packaged(library: Library, binary: Binary) -> bool:
    return bool(library.folders) and (binary.is_x86 or library.has_arm)


def _depth(member: str) -> int:
    """Returns how many folders below site-packages a wheel member is installed."""
    top, _, rest = member.partition("/")
    if not top.endswith(".data"):
        return member.count("/")
    scheme, _, rest = rest.partition("/")
    if scheme not in ("purelib", "platlib"):
        raise ReleaseError(
            f"{member} needs NVIDIA's libraries, but is installed outside site-packages, at no "
            "fixed distance from them. Move it into the package, and start it from an entry point."
        )
    return rest.count("/")


def _search_path(member: str, binary: Binary, used: Iterable[Library]) -> list[str]:
    up = [".."] * _depth(member)
    ours = ["/".join(("$ORIGIN", *up, folder)) for each in used for folder in each.folders]
    return list(dict.fromkeys((*ours, *binary.search_path)))


def _parsed(lines: Iterable[str]) -> list[Requirement]:
    try:
        return [Requirement(line) for line in lines]
    except InvalidRequirement as error:
        raise ReleaseError(f"The wheel has a bad requirement: {error}\nRepair it.") from error


def _is_required(library: Library, binary: Binary, declared: list[Requirement]) -> bool:
    """Whether the wheel asks for that package already, and not just in an extra."""
    is_linux = library.system == LINUX
    where = {
        "platform_system": library.system,
        "sys_platform": "linux" if is_linux else "win32",
        "os_name": "posix" if is_linux else "nt",
        "platform_machine": ("x86_64" if binary.is_x86 else "aarch64") if is_linux else "AMD64",
        "extra": "",
    }
    names = [
        canonicalize_name(each.name)
        for each in declared
        if each.marker is None or each.marker.evaluate(where)
    ]
    for name in names:
        if libraries.cuda_of(name) not in (None, library.cuda):
            raise ReleaseError(
                f"The wheel requires {name}, which is for CUDA {libraries.cuda_of(name)}, not "
                f"{library.cuda}. Pass that as --cuda, or start from a wheel without it."
            )
    return library.package in names


def _windows_note(folders: Iterable[str]) -> str:
    return (
        "Windows has no RPATH. Before the package loads its native code, it must call "
        "os.add_dll_directory() on each of these folders of site-packages that exists: "
        f"{', '.join(sorted(folders))}"
    )


def plan(
    binaries: Mapping[str, Binary], members: Iterable[str], requires: Iterable[str], cuda: int
) -> Plan:
    """Returns the requirements and RPATHs that let these binaries find NVIDIA's libraries."""
    result, declared = Plan(), _parsed(requires)
    bundled = {posixpath.basename(member).lower() for member in members}
    requirements, unpackaged = set(), set()
    dll_folders: set[str] = set()
    for member, binary in binaries.items():
        used = []
        for file in binary.needed:
            is_there = file.lower() in bundled or libraries.is_the_drivers(file)
            if is_there or not libraries.is_nvidias(file):
                continue
            library = _library_for(file, member, cuda)
            if not _is_packaged(library, binary):
                unpackaged.add(file)
                continue
            used.append(library)
            if not _is_required(library, binary, declared):
                requirements.add(library.requirement)
        if binary.system != LINUX:
            dll_folders.update(folder for each in used for folder in each.folders)
        elif used:
            path = _search_path(member, binary, used)
            if binary.is_runpath or path != list(binary.search_path):
                result.search_paths[member] = path
    result.requirements = sorted(requirements)
    result.notes = [
        f"No NVIDIA package can supply {file} on this platform. Put that file into the wheel."
        for file in sorted(unpackaged)
    ]
    if dll_folders:
        result.notes.append(_windows_note(dll_folders))
    return result
