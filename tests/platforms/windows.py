"""Installs our wheels in the Windows Python, and runs its programs under Wine."""

from tools import wheels, wine
from tools.once import once
from tools.targets import WINDOWS

from ..support.machine import require_program, require_x86_linux

SCRIPTS = wine.PYTHON_HOME / "Scripts"


def succeeds(*command, **variables):
    result = wine.call(*command, variables=variables)
    assert result.returncode == 0, result.stdout
    return result.stdout


def install_the_newest():
    succeeds(SCRIPTS / "deepwheel.exe", "install", "--sdist", wine.windows_path(wheels.sdist()))


@once
def install_our_wheels():
    runtime = wine.windows_path(wheels.runtime_wheel(WINDOWS))
    succeeds(wine.python(), "-m", "pip", "install", "--force-reinstall", "--no-deps", runtime)
    install_the_newest()
    return SCRIPTS


def installed():
    require_x86_linux()
    require_program("wine")
    install_our_wheels()
