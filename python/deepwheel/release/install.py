"""`deepwheel install`: builds a DeepSpeed wheel and installs it with pip or uv."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .build import build
from .errors import ReleaseError


def _made_by_uv() -> bool:
    config = Path(sys.prefix, "pyvenv.cfg")
    return config.exists() and re.search(rb"^uv\s*=", config.read_bytes(), re.MULTILINE) is not None


def install_commands(wheel: Path) -> list[list[str]]:
    """Returns the pip or uv commands that install the wheel.

    They replace any DeepSpeed, even one of the same version, but never a suitable torch.
    """
    if _made_by_uv() and (uv := shutil.which("uv")):
        target = ["--python", sys.executable, "--reinstall-package", "deepspeed"]
        return [[uv, "pip", "install", *target, str(wheel)]]
    pip = [sys.executable, "-m", "pip", "install", str(wheel)]
    # Requirements go first, so that the existing DeepSpeed stays if they cannot be installed.
    return [pip, [*pip, "--force-reinstall", "--no-deps", "--quiet"]]


def install(version: str | None = None, *, sdist: Path | None = None) -> str:
    """Installs into the environment of the running Python, and returns the wheel's name."""
    with tempfile.TemporaryDirectory(prefix="deepwheel-") as folder:
        wheel = build(version, folder=Path(folder), sdist=sdist)
        for command in install_commands(wheel):
            if subprocess.run(command).returncode:
                raise ReleaseError(
                    f"Installing {wheel.name} failed, for the reason above. "
                    "To install it by hand, make the file with `deepwheel build`."
                )
    return wheel.name
