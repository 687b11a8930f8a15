"""Runs build commands through ninja, which repeats only those whose inputs have changed."""

from __future__ import annotations

import importlib.metadata
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from ninja.ninja_syntax import escape, escape_path

from .paths import ROOT


@dataclass(frozen=True)
class Edge:
    """One command, and the file that it writes."""

    output: Path
    command: Sequence[str | Path]
    inputs: Sequence[Path]
    depfile: Path | None = None  # where the compiler lists the headers that it read


def _ninja() -> str:
    files = importlib.metadata.files("ninja") or []
    [program] = [each for each in files if each.name in ("ninja", "ninja.exe")]
    return str(program.locate())


def _name(path: Path) -> str:
    """Relative where it can be, so that no character of the checkout's path needs escaping."""
    return (path.relative_to(ROOT) if path.is_relative_to(ROOT) else path).as_posix()


def _manifest(folder: Path, edges: Iterable[Edge]) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    lines = [f"builddir = {escape(_name(folder))}", "rule run", "  command = $line"]
    for edge in edges:
        output, *inputs = (escape_path(_name(each)) for each in (edge.output, *edge.inputs))
        words = [_name(each) if isinstance(each, Path) else each for each in edge.command]
        lines += [f"build {output}: run {' '.join(inputs)}", f"  line = {escape(join(words))}"]
        lines += [f"  depfile = {escape(_name(edge.depfile))}"] if edge.depfile else []
    return "\n".join(lines) + "\n"


def build(folder: Path, edges: Iterable[Edge]) -> None:
    """Brings every edge's output up to date, or ends the task with the failed command's output."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / "build.ninja"
    with FileLock(folder / "lock"):  # Tests build side by side, and ninja has no lock of its own.
        manifest.write_text(_manifest(folder, edges), encoding="utf-8")
        command = [_ninja(), "--quiet", "-f", _name(manifest), "-j", str(os.cpu_count() or 1)]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(result.stdout + result.stderr)
