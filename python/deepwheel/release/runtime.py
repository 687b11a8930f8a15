"""Reads the runtime package that goes into a DeepSpeed wheel."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from ..runtime import __version__
from . import archives, paths
from .errors import ReleaseError


@dataclass(frozen=True)
class Runtime:
    version: str
    platform: str  # a wheel's platform tag
    files: archives.Files


def _installed_files(folder: Path) -> archives.Files:
    files: archives.Files = {}
    for path in paths.children(folder):
        if not paths.is_folder(path):
            files[path.name] = archives.read_file(path)
        elif path.name != "__pycache__":
            files.update(
                (f"{path.name}/{name}", data) for name, data in _installed_files(path).items()
            )
    return files


def get_runtime(wheel: Path | None) -> Runtime:
    """Reads the runtime from a deepwheel wheel or, if none is given, from this installation."""
    if wheel:
        what = str(wheel)
        files = archives.inside(
            archives.read_zip(archives.read_file(wheel), what), "deepwheel/runtime"
        )
    else:
        folder = Path(__file__).parent.parent / "runtime"
        what, files = str(folder), _installed_files(folder)

    try:
        manifest = json.loads(files["manifest.json"])
        version, platform = manifest["version"], manifest["platform"]
        if not re.fullmatch(r"[a-z0-9_.]+", platform):  # It becomes part of a file name.
            raise ValueError(platform)
    except (KeyError, TypeError, ValueError):
        raise ReleaseError(
            f"{what} holds no built deepwheel runtime. Use a wheel named "
            f"deepwheel-{__version__}-py3-none-PLATFORM.whl, as `pip wheel` makes it."
        ) from None
    if version != __version__:
        raise ReleaseError(
            f"{what} is deepwheel {version!r}, but this command is {__version__}. "
            "Use the same version for both."
        )
    return Runtime(version, platform, files)
