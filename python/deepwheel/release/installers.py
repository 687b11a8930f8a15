"""Drives pip or uv in two steps: one that only downloads, and one that changes the environment."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from .interpreter import Interpreter
from .requirements import Requirements

Command = list[str]


class InstallerError(Exception):
    """pip or uv has failed. The message is what it said."""


class Package(NamedTuple):
    """One that would be installed."""

    name: str
    version: str
    is_wheel: bool = True
    is_from_index: bool = True


@dataclass(frozen=True)
class _Installer:
    python: Interpreter
    wanted: Requirements
    folder: Path  # a temporary one

    def _file(self, name: str, lines: Iterable[str]) -> str:
        # Without the byte order mark, an older pip would take the system's code page.
        (self.folder / name).write_text("\n".join(lines) + "\n", encoding="utf-8-sig")
        return (self.folder / name).as_posix()

    def _everything(self, deepspeed: str) -> Command:
        """Returns the arguments for all the requirements, with that line for DeepSpeed."""
        self._file("constraints.txt", self.wanted.constraints)
        lines = (*self.wanted.options, "-c constraints.txt", *self.wanted.others, deepspeed)
        return ["-r", self._file("requirements.txt", lines)]

    def _only(self, packages: Iterable[Package]) -> Command:
        lines = (*self.wanted.options, *(f"{each.name}=={each.version}" for each in packages))
        return ["--no-deps", "-r", self._file("missing.txt", lines)]

    def _line_for(self, wheel: Path) -> str:
        extras = f"[{','.join(sorted(self.wanted.extras))}]" * bool(self.wanted.extras)
        digest = f" --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}"
        return f"deepspeed{extras} @ {wheel.as_uri()}{digest * self.wanted.has_hashes}"

    def _fetch(self, command: Command, *, is_quiet: bool = False) -> str:
        """Runs a command that leaves the environment alone. A quiet one returns its stderr."""
        result = subprocess.run(
            command,
            stderr=subprocess.PIPE if is_quiet else None,
            encoding="utf-8",
            errors="replace",
            # A stopped pip leaves its downloads.
            env={**os.environ, "TMPDIR": str(self.folder), "PYTHONIOENCODING": "utf-8"},
        )
        if result.returncode:
            raise InstallerError(result.stderr or "")
        return result.stderr or ""


class Pip(_Installer):
    upgrade = ("--upgrade",)

    @property
    def _pip(self) -> Command:
        is_ours = self.python.program == sys.executable
        other = () if is_ours else ("--python", self.python.program)  # It may have no pip.
        return [sys.executable, "-m", "pip", *other, "--disable-pip-version-check"]

    def plan(self, deepspeed: str, *options: str) -> list[Package]:
        report = self.folder / "report.json"
        dry_run = [*self._pip, "install", "--dry-run", "--report", str(report)]
        self._fetch([*dry_run, *options, *self._everything(deepspeed)], is_quiet=True)
        return [
            Package(
                name=canonicalize_name(each["metadata"]["name"]),
                version=each["metadata"]["version"],
                is_wheel=each["download_info"]["url"].endswith(".whl"),
                is_from_index=not each["is_direct"],
            )
            for each in json.loads(report.read_bytes())["install"]
        ]

    def prepare(self, wheel: Path) -> list[Command]:
        """Downloads what is missing, and returns the commands that install it with the wheel."""
        plan, folder = self.plan(self._line_for(wheel)), str(self.folder / "wheels")
        missing = [each for each in plan if each.name != "deepspeed"]
        # pip fetches a link again in any case, and an app's options may be for building an sdist.
        is_offline = not self.wanted.others or all(p.is_wheel and p.is_from_index for p in missing)
        if ahead := [p for p in missing if is_offline or (p.is_wheel and p.is_from_index)]:
            self._fetch([*self._pip, "wheel", "--wheel-dir", folder, *self._only(ahead)])

        install = [*self._pip, "install", *["--no-index"] * is_offline]
        everything = self._everything(self._line_for(wheel))
        commands = [[*install, *["--find-links", folder] * bool(ahead), *everything]] * bool(plan)
        if len(missing) == len(plan):  # This version is installed, so pip would keep it.
            commands.append([*install, "--force-reinstall", "--no-deps", str(wheel)])
        return commands


@dataclass(frozen=True)
class Uv(_Installer):
    program: str
    upgrade = ("--upgrade-package", "deepspeed")

    @property
    def _install(self) -> Command:
        return [self.program, "pip", "install", "--python", self.python.program]

    def _command(self, deepspeed: str) -> Command:
        return [*self._install, "--reinstall-package", "deepspeed", *self._everything(deepspeed)]

    def plan(self, deepspeed: str, *options: str) -> list[Package]:
        dry_run = [*self._command(deepspeed), *options, "--dry-run", "--color", "never"]
        said = self._fetch(dry_run, is_quiet=True)
        return [Package(*each) for each in re.findall(r"(?m)^ \+ (\S+)==(\S+)$", said)]

    def prepare(self, wheel: Path) -> list[Command]:
        """Puts what is missing into uv's cache, and returns the command that installs all."""
        if missing := [p for p in self.plan(self._line_for(wheel)) if p.name != "deepspeed"]:
            # uv has no command that only downloads. On the environment's disk, it can link files.
            with tempfile.TemporaryDirectory(prefix="deepwheel-", dir=self.python.prefix) as unused:
                self._fetch([*self._install, "--target", unused, *self._only(missing)])
        return [self._command(self._line_for(wheel))]


def installer_for(python: Interpreter, wanted: Requirements, folder: Path) -> Pip | Uv:
    uv = shutil.which("uv") if python.is_made_by_uv else None
    return Uv(python, wanted, folder, uv) if uv else Pip(python, wanted, folder)
