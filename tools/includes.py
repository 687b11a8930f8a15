"""Follows the `#include` lines of the project's C++ and CUDA files."""

from __future__ import annotations

import re
from pathlib import Path

from .paths import ROOT

_SEARCHED = ("src", "include", "tests/emulator")

# The folders of src, from the top down. Each may include only itself and those of later rows.
LAYERS = (("api",), ("cpu", "cuda", "io"), ("math", "platform"), ("core",))


def _direct(path: Path) -> set[Path]:
    names = re.findall(r'^#include "(.+?)"', path.read_text(encoding="utf-8"), re.MULTILINE)
    folders = (path.parent, *(ROOT / each for each in _SEARCHED))
    candidates = (folder / name for name in names for folder in folders)
    return {each.resolve() for each in candidates if each.is_file()}


def closure(path: Path) -> set[Path]:
    """The file itself, and every project header that it includes, directly or not."""
    found, waiting = set(), {ROOT / path}
    while waiting:
        found.add(current := waiting.pop())
        waiting |= _direct(current) - found
    return found


def against_the_layers(source: Path = ROOT / "src") -> list[str]:
    """One line for each `#include` that reaches up or sideways in LAYERS."""
    rank = {folder: row for row, folders in enumerate(LAYERS) for folder in folders}
    faults = []
    for path in sorted(each for each in source.glob("*/**/*") if each.is_file()):
        name = path.relative_to(source)
        own, text = name.parts[0], path.read_text(encoding="utf-8")
        for other in re.findall(r'^#include "(?:\.\./)*(\w+)/', text, re.MULTILINE):
            if other != own and rank.get(other, -1) <= rank.get(own, len(LAYERS)):
                faults.append(f"src/{name.as_posix()} may not include from src/{other}")
    return faults
