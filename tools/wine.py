"""Installs a Windows Python with Windows torch, and runs programs under Wine."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from . import conda, native
from .environment import REQUIREMENTS, run
from .once import once
from .paths import BUILD, ROOT
from .targets import WINDOWS

FOLDER = BUILD / "wine"
PYTHON_HOME = FOLDER / "python"
PYTHON = PYTHON_HOME / "python.exe"
PYTHON_VERSION = "3.11"
PROCESS_PRNG = native.Unit(Path("tests/platforms/process_prng.cpp"))
PACKAGES = (
    *("accelerate", "pytest", "torch", "transformers", "unearth", "pip"),
    *("einops", "hjson", "msgpack", "numpy", "psutil", "py-cpuinfo", "pydantic", "setuptools"),
)


def windows_path(path: Path) -> str:
    return "Z:" + str(path).replace("/", "\\")


def _variables(home: Path = PYTHON_HOME) -> dict[str, str]:
    return {
        "WINEPREFIX": str(FOLDER / "prefix"),
        "WINEARCH": "win64",
        "WINEDEBUG": "-all",
        "WINEPATH": windows_path(home / "Library/bin"),
        # Wine's own C runtime lacks functions that numpy calls, and its C++ runtime breaks the
        # locks of today's gloo. The others hang or open windows.
        "WINEDLLOVERRIDES": "ucrtbase,msvcp140=n,b;wbemprox=d;mscoree,mshtml=;winedbg.exe=d",
        "LC_ALL": "C.UTF-8",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks for NUMA data that Wine lacks.
    }


@once
def _prefix() -> Path:
    ready = FOLDER / "prefix" / "created"
    if not ready.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        run("wine", "wineboot", "-i", **_variables())
        run("wine", "winecfg", "-v", "win10", **_variables())
        ready.touch()
    return ready.parent


def _output_of(process: subprocess.Popen[bytes], seconds: int) -> bytes:
    """Reads a program's output until it ends. Wine's services keep the pipe open after that."""
    for _ in range(seconds):
        has_ended = process.poll() is not None
        try:
            return process.communicate(timeout=1)[0]
        except subprocess.TimeoutExpired as waiting:
            if has_ended:
                return waiting.stdout or b""
    process.kill()
    raise subprocess.TimeoutExpired(process.args, seconds)


def call(
    *command: str | Path,
    variables: Mapping[str, str] | None = None,
    timeout: int = 2400,
    home: Path = PYTHON_HOME,
) -> subprocess.CompletedProcess[str]:
    """Runs a Windows program. Its output is piped, since Python dies under Wine 8 with a file."""
    _prefix()
    with subprocess.Popen(
        ["wine", *map(str, command)],
        cwd=ROOT,
        env={**os.environ, **_variables(home), **(variables or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        output = _output_of(process, timeout).decode(errors="replace").replace("\r\n", "\n")
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def install_python(version: str, home: Path) -> Path:
    python = conda.install_python(version, home, "win-64")
    compiler = native.zig(WINDOWS, BUILD)
    dll = compiler.link("bcryptprimitives.dll", [PROCESS_PRNG], "-shared")
    shutil.copy(dll, home)
    return python


def uv_target(version: str, home: Path) -> tuple[str | Path, ...]:
    """Returns uv's options for a Windows Python. pip would read markers for this machine."""
    return (
        *("--python", sys.executable, "--target", home / "Lib/site-packages"),
        *("--python-platform", "x86_64-pc-windows-msvc", "--python-version", version),
    )


@once
def python() -> Path:
    """Installs the tests' Windows Python with our pinned packages, and returns its path."""
    ready, wanted = PYTHON_HOME / "created", repr(PACKAGES).encode() + REQUIREMENTS.read_bytes()
    if not ready.exists() or ready.read_bytes() != wanted:
        shutil.rmtree(PYTHON_HOME, ignore_errors=True)
        install_python(PYTHON_VERSION, PYTHON_HOME)
        uv = (sys.executable, "-m", "uv", "pip", "install", "--quiet", "-c", REQUIREMENTS)
        run(*uv, *uv_target(PYTHON_VERSION, PYTHON_HOME), *PACKAGES)
        ready.write_bytes(wanted)
    return PYTHON
