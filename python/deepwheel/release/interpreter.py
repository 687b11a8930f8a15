"""Describes the Python that `deepwheel install` installs into."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import packaging
from packaging.version import Version

from .errors import ReleaseError, trying_to
from .matrix import PYTHONS

_PROGRAMS = ("python.exe", "Scripts/python.exe") if sys.platform == "win32" else ("bin/python",)
_QUERY = """
import json, sys, sysconfig
facts = {"prefix": sys.prefix, "platform": sysconfig.get_platform()}
facts["version"] = "%d.%d" % sys.version_info[:2]
site = sysconfig.get_path("purelib").lower()
facts["sees_packages"] = not sys.flags.no_site or site in map(str.lower, sys.path)
if sys.version_info >= (3, 9):
    sys.path.append(sys.argv[1])
    from packaging.markers import default_environment
    facts["markers"] = default_environment()
print("\\n" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Interpreter:
    program: str
    prefix: Path
    markers: dict[str, str]

    @property
    def is_made_by_uv(self) -> bool:
        config = self.prefix / "pyvenv.cfg"
        return config.exists() and re.search(rb"(?m)^uv\s*=", config.read_bytes()) is not None


def _program_at(path: Path) -> str:
    candidates = (path, *(path / each for each in _PROGRAMS))
    if not (found := next(filter(None, (shutil.which(str(each)) for each in candidates)), None)):
        raise ReleaseError(f"There is no Python at {path}. Name its program, or its folder.")
    return os.path.abspath(found)  # noqa: PTH100, since a link's target is outside the environment


def find(path: Path | None) -> Interpreter:
    """Returns the Python at a path, or else this one, if our wheel fits it."""
    program = _program_at(path) if path else sys.executable
    our_packages = str(Path(packaging.__file__).parent.parent)  # It may have no packaging.
    with trying_to("run", Path(program)):
        result = subprocess.run(
            [program, "-I", "-c", _QUERY, our_packages],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    try:
        facts = json.loads(result.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        reason = result.stderr.strip() or f"it ended with status {result.returncode}"
        raise ReleaseError(f"{program} does not work as a Python: {reason}") from None
    if Version(facts["version"]) < Version(PYTHONS[0]):
        raise ReleaseError(f"{program} is Python {facts['version']}. Use {PYTHONS[0]} or later.")
    if facts["platform"] != (own := sysconfig.get_platform()):
        raise ReleaseError(f"{program} is for {facts['platform']}. Use a Python for {own}.")
    if not facts["sees_packages"]:
        raise ReleaseError(
            f"{program} would not see what is installed into it. Add the line `import site` to "
            "the ._pth file beside it."
        )
    return Interpreter(program=program, prefix=Path(facts["prefix"]), markers=facts["markers"])
