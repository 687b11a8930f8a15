"""Makes the virtual environments under build/, and runs commands in them. Standard library only."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

from .paths import BUILD, ROOT
from .stages import stage

REQUIREMENTS = ROOT / "requirements-dev.txt"
SHARED_RESULTS = "DEEPWHEEL_SHARED_RESULTS"  # a variable that names a folder; see once.py


def run(*command: str | Path, **variables: str) -> None:
    """Runs a command in the checkout, and ends the task if it fails."""
    words = list(map(str, command))
    # The tests start hundreds of processes, and each would compile all that it imports.
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **variables}
    if status := subprocess.run(words, cwd=ROOT, env=variables).returncode:
        raise SystemExit(f"Failed with status {status}: {' '.join(words[:6])}")


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def scripts(self) -> Path:
        return self.folder / ("Scripts" if os.name == "nt" else "bin")

    @property
    def python(self) -> Path:
        return self.scripts / ("python.exe" if os.name == "nt" else "python")

    def module(self, name: str, *arguments: str | Path) -> None:
        run(self.python, "-m", name, *arguments)

    def tool(self, name: str, *arguments: str) -> None:
        """Runs a module of tools/ with the checkout's own deepwheel, not an installed one."""
        run(self.python, "-m", f"tools.{name}", *arguments, PYTHONPATH=str(ROOT / "python"))

    def install(self, *arguments: str | Path) -> None:
        self.module("pip", "install", *arguments)

    def create(self) -> None:
        ready = self.folder / "created"
        if ready.exists() and self.python.exists():
            return
        # Debian's Python can have pip but not ensurepip.
        has_ensurepip = importlib.util.find_spec("ensurepip") is not None
        venv.create(self.folder, clear=True, symlinks=os.name != "nt", with_pip=has_ensurepip)
        if not has_ensurepip:
            run(sys.executable, "-m", "pip", "--python", self.python, "install", "pip")
        ready.touch()


def development() -> Environment:
    """Returns build/env, with requirements-dev.txt installed."""
    environment = Environment(BUILD / "env")
    environment.create()
    installed, wanted = environment.folder / REQUIREMENTS.name, REQUIREMENTS.read_bytes()
    if not installed.exists() or installed.read_bytes() != wanted:
        with stage("Install the development environment into build/env"):
            environment.install("--quiet", "uv")
            environment.module("uv", "pip", "install", "--quiet", "-r", REQUIREMENTS)
        installed.write_bytes(wanted)
    return environment
