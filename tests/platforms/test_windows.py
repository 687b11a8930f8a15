"""The Windows wheels, on Windows Python and Windows torch, under Wine."""

import json

import pytest

from tools import native, wheels, wine
from tools.changes import files_marked
from tools.once import once
from tools.paths import BUILD
from tools.targets import WINDOWS

from ..support.installs import NEWEST, PEFT, alone, whole_release
from ..support.machine import require_program, require_x86_linux

pytestmark = pytest.mark.rerun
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


@pytest.fixture(autouse=True)
def _installed():
    require_x86_linux()
    require_program("wine")
    install_our_wheels()


# xdist starts with the largest group, so the DLL is built while other tests run.
@pytest.mark.xdist_group("commands")
def test_the_doctor():
    report = json.loads(succeeds(SCRIPTS / "ds_doctor.exe", "--json"))
    assert (report["platform"], report["deepspeed"].partition("+")[0]) == ("win-amd64", NEWEST)
    assert report["thread_source"] == "torch's OpenMP runtime"


@pytest.mark.xdist_group("commands")
def test_the_report_lists_all_our_ops():
    report = succeeds(SCRIPTS / "ds_report.exe")
    assert (report.count("[YES]"), "FAIL" in report, "Error" in report) == (20, False, False)


@pytest.mark.slow(group="packaging")
@pytest.mark.xdist_group("commands")
def test_windows_builds_the_same_wheel(tmp_path):
    sdist = wine.windows_path(wheels.sdist())
    succeeds(
        SCRIPTS / "deepwheel.exe", "build", "--sdist", sdist, "-o", wine.windows_path(tmp_path)
    )
    [wheel] = tmp_path.iterdir()
    assert wheel.read_bytes() == wheels.deepspeed_wheel(WINDOWS).read_bytes()


@pytest.mark.slow(group="packaging")
@pytest.mark.xdist_group("commands")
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


PARTS = {"distributed": "ranks", "checkpoints": "checkpoints", "disk": "disk"}


@pytest.mark.parametrize("part", [*PARTS.values(), "the rest"])
def test_what_depends_on_the_system(part):
    """Runs in parts, so that the workers can share the work."""
    marked = files_marked("by_system")
    files = [each for each in marked if PARTS.get(each.split("/")[1], "the rest") == part]
    peft = wine.windows_path(alone(PEFT))
    pytest_passes(
        *files, "-m", "by_system and not (cuda or slow)", "-k", "not emulator", PYTHONPATH=peft
    )


@pytest.mark.slow(group="checkpoints")
@pytest.mark.parametrize("words", ["kill_at", "not kill_at"])
def test_accidents_in_a_save(words):
    files = [each for each in files_marked("by_system") if "/checkpoints/" in each]
    pytest_passes(*files, "-m", "by_system and slow", "-k", words)


@pytest.mark.slow(group="kernels")
def test_the_optimizers_through_the_dlls_cuda_loader():
    emulator = wine.windows_path(native.zig(WINDOWS, BUILD).emulator())
    pytest_passes("tests/optimizers", "-k", "emulator", EMULATOR=emulator)
