"""The Windows wheels, on Windows Python and Windows torch, under Wine."""

import json

import pytest

from tools import native, wheels, wine
from tools.changes import files_marked
from tools.paths import BUILD
from tools.targets import WINDOWS

from ..support.installs import NEWEST, whole_release
from ..support.machine import require_program, require_x86_linux

pytestmark = pytest.mark.rerun
SCRIPTS = wine.PYTHON_HOME / "Scripts"


def succeeds(*command, **variables):
    result = wine.call(*command, variables=variables)
    assert result.returncode == 0, result.stdout
    return result.stdout


def install_the_newest():
    succeeds(SCRIPTS / "deepwheel.exe", "install", "--sdist", wine.windows_path(wheels.sdist()))


@pytest.fixture(scope="module", autouse=True)
def _installed():
    require_x86_linux()
    require_program("wine")
    runtime = wine.windows_path(wheels.runtime_wheel(WINDOWS))
    succeeds(wine.python(), "-m", "pip", "install", "--force-reinstall", "--no-deps", runtime)
    install_the_newest()


def test_the_doctor():
    report = json.loads(succeeds(SCRIPTS / "ds_doctor.exe", "--json"))
    assert (report["platform"], report["deepspeed"].partition("+")[0]) == ("win-amd64", NEWEST)
    assert report["thread_source"] == "torch's OpenMP runtime"


def test_the_report_lists_all_our_ops():
    report = succeeds(SCRIPTS / "ds_report.exe")
    assert (report.count("[YES]"), "FAIL" in report, "Error" in report) == (18, False, False)


@pytest.mark.slow(group="packaging")
def test_windows_builds_the_same_wheel(tmp_path):
    sdist = wine.windows_path(wheels.sdist())
    succeeds(
        SCRIPTS / "deepwheel.exe", "build", "--sdist", sdist, "-o", wine.windows_path(tmp_path)
    )
    [wheel] = tmp_path.iterdir()
    assert wheel.read_bytes() == wheels.deepspeed_wheel(WINDOWS).read_bytes()


@pytest.mark.slow(group="packaging")
def test_an_apps_pin_installs_from_the_index():
    index = wine.windows_path(whole_release() / "simple")
    try:
        succeeds(
            wine.PYTHON, "-m", "pip", "install", "deepspeed==0.12.6", "--extra-index-url", index
        )
        report = json.loads(succeeds(SCRIPTS / "ds_doctor.exe", "--json"))
        assert report["deepspeed"].startswith("0.12.6+dw.")
    finally:
        install_the_newest()


def pytest_passes(*arguments, **variables):
    succeeds(wine.PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments, **variables)


def test_what_depends_on_the_system():
    pytest_passes(*files_marked("by_system"), "-m", "by_system and not cuda", "-k", "not emulator")


@pytest.mark.slow(group="kernels")
def test_the_optimizers_through_the_dlls_cuda_loader():
    emulator = wine.windows_path(native.zig(WINDOWS, BUILD).emulator())
    pytest_passes("tests/optimizers", "-k", "emulator", EMULATOR=emulator)
