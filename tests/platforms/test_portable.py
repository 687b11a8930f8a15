"""Our wheel inside an app: packed by PyInstaller, in an embedded Python, and read-only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tools import wheels, wine

from ..support import installs
from ..support.machine import linux_only
from ..support.processes import run
from .windows import SCRIPTS, installed, succeeds

pytestmark = [linux_only, pytest.mark.slow(group="packaging")]
APP = Path(__file__).with_name("packed_app.py")
ODD = "Моё app 日本語 é"
PYINSTALLER = "pyinstaller==6.22.3"
# Packing them would take many minutes, and is the work of their own hooks.
LEFT_OUTSIDE = [
    "accelerate",
    "einops",
    "huggingface_hub",
    "matplotlib",
    "numpy",
    "peft",
    "psutil",
    "pydantic",
    "pydantic_core",
    "pytest",
    "requests",
    "rich",
    "safetensors",
    "setuptools",
    "sympy",
    "torch",
    "tqdm",
    "transformers",
    "triton",
    "yaml",
]


def packing(folder, path=str):
    places = (f"--{name}path={path(folder / name)}" for name in ("dist", "work", "spec"))
    return (
        "-m",
        "PyInstaller",
        path(APP),
        *places,
        *(f"--exclude-module={n}" for n in LEFT_OUTSIDE),
    )


def check_result(output, version, library_inside):
    installed_version, library = (output / "result").read_text(encoding="utf-8").splitlines()
    assert installed_version.startswith(f"{version}+dw.")
    assert library_inside in library


def libraries():
    return [each for each in sys.path if each.startswith((sys.prefix, sys.base_prefix))]


@pytest.mark.parametrize(("version", "form"), [(installs.NEWEST, "--onedir"), ("0.14.0", "-F")])
def test_a_packed_app(tmp_path, version, form):
    path = installs.our_wheel(version), installs.packages("pyinstaller", PYINSTALLER)
    run(sys.executable, *packing(tmp_path / ODD), form, PYTHONPATH=os.pathsep.join(map(str, path)))
    [program] = (each for each in (tmp_path / ODD / "dist").rglob("packed_app") if each.is_file())
    run(program, tmp_path, *libraries(), cwd=tmp_path, TMPDIR=tmp_path)
    check_result(tmp_path, version, str(tmp_path))


def test_from_a_read_only_folder(tmp_path):
    """The app's folder is also its home and its current folder."""
    shutil.copytree(installs.our_wheel(installs.NEWEST), folder := tmp_path / ODD)
    shutil.copy(APP, folder)
    as_a_user = ("setpriv", "--bounding-set=-dac_override") * (os.geteuid() == 0)
    run("chmod", "-R", "a-w", folder)
    try:
        assert subprocess.run([*as_a_user, "touch", folder / "probe"]).returncode
        run(*as_a_user, sys.executable, APP.name, tmp_path, cwd=folder, HOME=folder)
    finally:
        run("chmod", "-R", "u+w", folder)
    check_result(tmp_path, installs.NEWEST, ODD)


WINDOWS_DLLS = wine.PYTHON_HOME / "Library/bin"
WINDOWS_LIBRARIES = [wine.PYTHON_HOME / each for each in ("Lib", "DLLs", "Lib/site-packages")]


@pytest.mark.xdist_group("commands")
def test_a_packed_app_under_wine(tmp_path):
    installed()
    tools = installs.for_windows("pyinstaller-windows", PYINSTALLER)
    command = packing(tmp_path / ODD, wine.windows_path)
    succeeds(wine.PYTHON, *command, PYTHONPATH=wine.windows_path(tools))
    program = tmp_path / ODD / "dist/packed_app/packed_app.exe"
    for each in wine.PYTHON_HOME.glob("*.dll"):  # Windows' own libraries, where Wine's fall short
        shutil.copy(each, program.parent)
    succeeds(program, *map(wine.windows_path, (tmp_path, *WINDOWS_LIBRARIES)))
    check_result(tmp_path, installs.NEWEST, ODD)


@pytest.mark.xdist_group("commands")
def test_an_embedded_python_under_wine(tmp_path):
    """Like python.org's embeddable one: a ._pth file sets its path, and it has no pip."""
    installed()
    (home := tmp_path / ODD / "python_embeded").mkdir(parents=True)
    for each in (wine.PYTHON, *wine.PYTHON_HOME.glob("*.dll"), *WINDOWS_DLLS.glob("*.dll")):
        shutil.copy(each, home)
    (site := home / "Lib/site-packages").mkdir(parents=True)
    for each in WINDOWS_LIBRARIES[-1].iterdir():
        if not any(word in each.name for word in ("deep", "pip")):
            (site / each.name).symlink_to(each)
    lines = [*map(wine.windows_path, WINDOWS_LIBRARIES[:2]), "."]
    pth = home / f"python{wine.PYTHON_VERSION.replace('.', '')}._pth"
    (file := tmp_path / "requirements.txt").write_bytes("deepspeed>=0.20\r\n".encode("utf-16"))
    install = (SCRIPTS / "deepwheel.exe", "install", "-r", wine.windows_path(file))
    install += ("--python", wine.windows_path(home), "--sdist", wine.windows_path(wheels.sdist()))

    pth.write_text("\n".join([*lines, "#import site"]))
    assert "Add the line `import site`" in wine.call(*install).stdout
    pth.write_text("\n".join([*lines, "import site"]))
    succeeds(*install)
    succeeds(home / "python.exe", *map(wine.windows_path, (APP, tmp_path)))
    check_result(tmp_path, installs.NEWEST, ODD)
    assert "Everything works" in succeeds(home / "Scripts/ds_doctor.exe")
