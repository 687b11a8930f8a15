"""Reads the dependencies and search path of ELF and PE binaries, and sets an ELF's RPATH."""

from __future__ import annotations

import shutil
import struct
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pefile
from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSegment
from elftools.elf.elffile import ELFFile

from ..runtime.nvidia.libraries import LINUX, WINDOWS
from .errors import ReleaseError

MAGIC_BYTES = 4
_ELF, _PE = b"\x7fELF", b"MZ"
_IMPORTS = ("IMPORT", "DELAY_IMPORT")


@dataclass(frozen=True)
class Binary:
    system: str
    is_x86: bool
    needed: tuple[str, ...]
    search_path: tuple[str, ...] = ()
    is_runpath: bool = False  # RUNPATH, unlike RPATH, is overridden by LD_LIBRARY_PATH.


def may_be_binary(start: bytes) -> bool:
    return start.startswith((_ELF, _PE))


def _read_elf(path: Path) -> Binary:
    with path.open("rb") as file:
        elf = ELFFile(file)
        segments = [each for each in elf.iter_segments() if isinstance(each, DynamicSegment)]
        tags = [tag for segment in segments for tag in segment.iter_tags()]
        needed, rpaths, runpaths = (
            [getattr(tag, kind) for tag in tags if tag["d_tag"] == f"DT_{kind.upper()}"]
            for kind in ("needed", "rpath", "runpath")
        )
        folders = tuple(filter(None, ":".join(runpaths or rpaths).split(":")))
        return Binary(
            LINUX, elf["e_machine"] == "EM_X86_64", tuple(needed), folders, bool(runpaths)
        )


def _read_pe(path: Path) -> Binary:
    with pefile.PE(str(path), fast_load=True) as pe:
        wanted = [pefile.DIRECTORY_ENTRY[f"IMAGE_DIRECTORY_ENTRY_{kind}"] for kind in _IMPORTS]
        pe.parse_data_directories(wanted)
        entries = [each for kind in _IMPORTS for each in getattr(pe, f"DIRECTORY_ENTRY_{kind}", ())]
        is_x86 = pe.FILE_HEADER.Machine == pefile.MACHINE_TYPE["IMAGE_FILE_MACHINE_AMD64"]
        return Binary(WINDOWS, is_x86, tuple(each.dll.decode(errors="replace") for each in entries))


def read(path: Path) -> Binary | None:
    """Parses an ELF or PE file. Returns None if it has the magic bytes but cannot be parsed."""
    with path.open("rb") as file:
        is_elf = file.read(MAGIC_BYTES) == _ELF
    try:
        return _read_elf(path) if is_elf else _read_pe(path)
    except (ELFError, pefile.PEFormatError, struct.error, ValueError, OverflowError, OSError):
        return None


def set_search_path(path: Path, folders: Sequence[str], what: str) -> None:
    """Sets an ELF file's library search path with patchelf.

    It writes RPATH, not RUNPATH, so that a toolkit on LD_LIBRARY_PATH cannot override pip's
    libraries.
    """
    program = shutil.which("patchelf", path=sysconfig.get_path("scripts")) or shutil.which(
        "patchelf"
    )
    if program is None:
        raise ReleaseError(
            "Linking a Linux wheel needs patchelf, which Windows lacks. "
            "On Linux or in WSL, `pip install patchelf` and run this there."
        )
    command = [program, "--force-rpath", "--set-rpath", ":".join(folders), str(path)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ReleaseError(
            f"patchelf cannot change {what}: {result.stderr.strip()}. "
            f"Link that file with the RPATH {':'.join(folders)} instead."
        )
