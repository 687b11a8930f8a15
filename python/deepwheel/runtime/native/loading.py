"""Loads a DLL without a dialog, and explains why Windows has refused one."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path
from typing import NamedTuple

_NO_DIALOGS = 0x8001  # SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX

REINSTALL = "Reinstall the wheel that was built for this platform."


class Refusal(NamedTuple):
    cause: str
    remedy: str


_BY_POLICY = Refusal(
    "Smart App Control or an application control policy blocks an unsigned DLL.",
    "Ask whoever manages this computer to allow it. Smart App Control (Windows Security, App & "
    "browser control) makes no exceptions and can only be turned off; WSL is unaffected.",
)
_BY_ANTIVIRUS = Refusal(
    "An antivirus program blocks a DLL.",
    "Restore the file from its quarantine, or allow it and reinstall the package.",
)
# By Windows' error code
BLOCKS = {
    **dict.fromkeys((577, 1260, 4551), _BY_POLICY),
    **dict.fromkeys((225, 226), _BY_ANTIVIRUS),
    5: Refusal(
        "This account may not run a DLL.",
        "Give it the right to read and execute the file, or allow it in the antivirus program.",
    ),
    1455: Refusal(
        "Windows has too little virtual memory to load a DLL.",
        "Enlarge the paging file, or close other programs.",
    ),
}


def _without_dialogs(path: Path) -> ctypes.CDLL:
    if sys.platform == "win32":
        set_mode, earlier = ctypes.WinDLL("kernel32").SetThreadErrorMode, ctypes.c_uint32()
        set_mode(_NO_DIALOGS, ctypes.byref(earlier))
        try:
            return ctypes.CDLL(str(path))
        finally:
            set_mode(earlier, None)
    else:
        return ctypes.CDLL(str(path))


def _refusal(path: Path, error: BaseException) -> Refusal:
    if known := BLOCKS.get(getattr(error, "winerror", 0)):
        return known
    if path.exists():
        return Refusal("It is damaged, for another system, or lacks a system library.", REINSTALL)
    remedy = (
        f"Restore it from the antivirus program's quarantine, if it is there. Or else: {REINSTALL}"
    )
    return Refusal("The file is missing.", remedy if sys.platform == "win32" else REINSTALL)


def load(path: Path) -> ctypes.CDLL:
    try:
        return _without_dialogs(path)
    except OSError as error:
        first = error.__cause__ or error  # PyInstaller wraps it.
        cause, remedy = _refusal(path, first)
        raise RuntimeError(f"deepwheel cannot load {path}: {first}. {cause} {remedy}") from error
