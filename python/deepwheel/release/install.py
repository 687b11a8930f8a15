"""`deepwheel install`: builds a DeepSpeed wheel and installs it with pip or uv.

Neither installer undoes its work when it is interrupted. So everything is downloaded first, which
can be stopped at any moment, and the environment is then changed in a step that cannot.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ..runtime.doctor import stopping
from ..runtime.doctor.console import tell
from . import detached
from .build import build
from .errors import ReleaseError

Command = list[str]

_BY_HAND = "To install it by hand, make the file with `deepwheel build`."


def _made_by_uv() -> bool:
    config = Path(sys.prefix, "pyvenv.cfg")
    return config.exists() and re.search(rb"^uv\s*=", config.read_bytes(), re.MULTILINE) is not None


def _fetch(command: Command, wheel: Path, *, capture: bool = False) -> str:
    """Runs a command that leaves the environment alone. With `capture`, returns its stderr."""
    result = subprocess.run(
        command,
        stderr=subprocess.PIPE if capture else None,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "TMPDIR": str(wheel.parent)},  # A stopped pip leaves its downloads.
    )
    if result.returncode:
        if capture:
            tell(result.stderr.rstrip())
        raise ReleaseError(
            f"Cannot get the requirements of {wheel.name}, for the reason above. "
            f"Nothing was installed. {_BY_HAND}"
        )
    return result.stderr or ""


def _prepare_with_uv(uv: str, wheel: Path) -> list[Command]:
    """Puts the missing requirements into uv's cache. Returns the command that installs all."""
    install = [uv, "pip", "install", "--python", sys.executable]
    command = [*install, "--reinstall-package", "deepspeed", str(wheel)]
    plan = _fetch([*command, "--dry-run", "--color", "never"], wheel, capture=True)
    if missing := re.findall(r"(?m)^ \+ (?!deepspeed==)(\S+==\S+)", plan):
        # uv has no command that only downloads. On the environment's disk, it can link the files.
        with tempfile.TemporaryDirectory(prefix="deepwheel-", dir=sys.prefix) as unused:
            _fetch([*install, "--no-deps", "--target", unused, *missing], wheel)
    return [command]


def _prepare_with_pip(wheel: Path) -> list[Command]:
    """Downloads the missing requirements. Returns the commands that install them and the wheel."""
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    folder, report = str(wheel.parent), wheel.with_name("report.json")
    _fetch([*pip, "install", "--dry-run", "--report", str(report), str(wheel)], wheel)
    plan = [each["metadata"] for each in json.loads(report.read_bytes())["install"]]
    missing = [f"{each['name']}=={each['version']}" for each in plan if each["name"] != "deepspeed"]
    if missing:
        _fetch([*pip, "wheel", "--no-deps", "--wheel-dir", folder, *missing], wheel)

    install = [*pip, "install", "--no-index", "--find-links", folder, str(wheel)]
    commands = [install] if plan else []
    if len(missing) == len(plan):  # This version is installed, so pip would keep it.
        commands.append([*install, "--force-reinstall", "--no-deps"])
    return commands


def install(version: str | None = None, *, sdist: Path | None = None) -> str:
    """Installs into the environment of the running Python, and returns the wheel's name.

    It replaces any DeepSpeed, even one of the same version, but never a suitable torch.
    """
    with tempfile.TemporaryDirectory(prefix="deepwheel-") as folder:
        wheel = build(version, folder=Path(folder), sdist=sdist)
        uv = shutil.which("uv") if _made_by_uv() else None
        commands = _prepare_with_uv(uv, wheel) if uv else _prepare_with_pip(wheel)
        with stopping.only_after(f"installing {wheel.name}"):
            tell(f"Installing {wheel.name}. Ctrl-C waits until this is done.")
            for command in commands:
                if detached.run(command, logs=wheel.parent):
                    raise ReleaseError(
                        f"Installing {wheel.name} failed, for the reason above. {_BY_HAND}"
                    )
    return wheel.name
