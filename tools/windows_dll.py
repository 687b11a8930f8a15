"""Gives the Windows DLL its version information, and its signature if there is a way to sign."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from deepwheel import __version__

SIGN_VARIABLE = "DEEPWHEEL_SIGN_COMMAND"


def version_resource(folder: Path) -> Path:
    """Writes the script of what Explorer and antivirus programs show, unless it is as it was."""
    numbers = ",".join((*__version__.split("."), "0")[:4])
    strings = {
        "CompanyName": "The deepwheel project",
        "FileDescription": "DeepSpeed's native ops, by deepwheel",
        "InternalName": "deepwheel",
        "LegalCopyright": "Licensed under Apache-2.0",
        "OriginalFilename": "deepwheel.dll",
        "ProductName": "deepwheel",
        **dict.fromkeys(("FileVersion", "ProductVersion"), __version__),
    }
    lines = [
        f"1 VERSIONINFO FILEVERSION {numbers} PRODUCTVERSION {numbers}",
        "FILEOS 0x40004 FILETYPE 2 {",  # a DLL for Windows NT
        'BLOCK "StringFileInfo" { BLOCK "040904b0" {',  # US English, in UTF-16
        *(f'VALUE "{name}", "{value}"' for name, value in strings.items()),
        '} } BLOCK "VarFileInfo" { VALUE "Translation", 0x409, 0x4b0 } }\n',
    ]
    path, text = folder / "version.rc", "\n".join(lines).encode("ascii")
    if not path.exists() or path.read_bytes() != text:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
    return path


def signed(library: Path) -> Path:
    """Returns a copy that the command in SIGN_VARIABLE has signed, or else the DLL itself."""
    if not (command := os.environ.get(SIGN_VARIABLE, "").strip()):
        return library
    (folder := library.with_name("signed")).mkdir(exist_ok=True)
    copy = Path(shutil.copy(library, folder))
    quote = subprocess.list2cmdline if os.name == "nt" else shlex.join
    if status := subprocess.run(f"{command} {quote([str(copy)])}", shell=True).returncode:
        raise SystemExit(f"The command in {SIGN_VARIABLE} failed with status {status}.")
    if copy.read_bytes() == library.read_bytes():
        raise SystemExit(f"The command in {SIGN_VARIABLE} must sign its last argument in place.")
    return copy
