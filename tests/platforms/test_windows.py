"""The Windows wheels, on Windows Python and Windows torch, under Wine."""

import json

import pytest

from tools import native, wheels, wine
from tools.changes import files_marked
from tools.paths import BUILD
from tools.targets import WINDOWS

from ..support.installs import NEWEST, PEFT, alone, whole_release
from .windows import SCRIPTS, install_the_newest, installed, succeeds

pytestmark = pytest.mark.rerun


@pytest.fixture(autouse=True)
def _installed():
    installed()


# xdist starts with the largest group, so the DLL is built while other tests run.
@pytest.mark.xdist_group("commands")
def test_the_doctor():
    report = json.loads(succeeds(SCRIPTS / "ds_doctor.exe", "--json"))
    assert (report["platform"], report["deepspeed"].partition("+")[0]) == ("win-amd64", NEWEST)
    assert report["thread_source"] == "torch's OpenMP runtime"


@pytest.mark.xdist_group("commands")
def test_the_report_lists_all_our_ops():
    report = succeeds(SCRIPTS / "ds_report.exe")
    assert (report.count("[YES]"), "FAIL" in report, "Error" in report) == (21, False, False)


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


@pytest.mark.slow(group="grid")
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_training_grid(ranks):
    pytest_passes(f"tests/training/test_grid.py::test_every_pair[{ranks}-cpu]")


@pytest.mark.slow(group="kernels")
def test_the_optimizers_through_the_dlls_cuda_loader():
    emulator = wine.windows_path(native.zig(WINDOWS, BUILD).emulator())
    pytest_passes("tests/optimizers", "-k", "emulator", EMULATOR=emulator)
