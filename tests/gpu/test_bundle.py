"""The whole GPU check, from its bundle, as a rehearsal on the CPU."""

import re
import sys

import pytest

from tools.gpu_check.kernels import KERNELS
from tools.paths import ROOT

from ..support.emulator import needs_no_gpu
from ..support.machine import require_x86_linux
from ..support.processes import run
from .check_rig import output, verdicts

pytestmark = [needs_no_gpu, pytest.mark.slow(group="examples"), pytest.mark.xdist_group("bundle")]

RATIO = r"\d+\.\d\dx"
MAY_BE_SKIPPED = "requirements|streams and graphs|memcheck|racecheck|other models|build stock"


@pytest.fixture(scope="module")
def check():
    require_x86_linux()
    run(sys.executable, "-m", "tools.gpu_bundle")
    return sys.executable, ROOT / "dist/gpu-check.zip"


def test_the_rehearsal_runs_every_step_that_needs_no_gpu(check, tmp_path):
    patient = ("--seconds", 1400, "--step-seconds", 600)  # Other tests share the cores.
    result = run(*check, *patient, check=False, cwd=tmp_path, PIP_NO_INDEX=1)
    report = (tmp_path / "gpu-report.txt").read_text(encoding="utf-8")
    assert result.returncode == 0, report + result.stderr
    assert report.startswith("REHEARSAL")
    not_ok = [title for title, verdict in verdicts(report).items() if verdict != "ok"]
    assert [title for title in not_ok if not re.search(MAY_BE_SKIPPED, title)] == []
    assert re.findall(r"(?m)^(\w+) +rehearsed ", report) == list(KERNELS)
    assert re.search(r"gpu-check-\w+/ours/", output(report, "setup: doctor"))  # its own wheel

    for title, pattern, count in (
        ("inference: timings", f"{RATIO} eager", 2),
        ("optimizers: timings", f"{RATIO} torch", 3),
        ("quantizers: timings", RATIO, 7),
        ("layers: timings", f"{RATIO} torch", 11),
        ("inference: beside stock", f"{RATIO} stock", 1),
        ("optimizers: beside stock", f"{RATIO} stock", 2),
        ("quantizers: beside stock", r"\b0 of [1-9]\d* differ", 18),
    ):
        assert len(re.findall(pattern, output(report, title))) == count, output(report, title)
    assert "transformers 4.36.2" in output(report, "inference: beside stock")


def test_a_deadline_during_setup_leaves_the_whole_plan(check, tmp_path):
    report = tmp_path / "new folder/report.txt"
    result = run(*check, "--only", "disk", "--seconds", 1, "--report", report, check=False)
    text = report.read_text(encoding="utf-8")
    assert result.returncode == 3
    assert "State: stopped by the deadline" in text
    assert verdicts(text)["disk: test_locked.py"] == "not reached"
    assert {title.partition(":")[0] for title in verdicts(text)} == {"setup", "disk"}


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--report", ".", "not a regular file"), ("--steps", "999", "numbered from 1 to")],
)
def test_a_bad_option_is_refused_before_any_step(check, tmp_path, option, value, message):
    result = run(*check, option, value, check=False, cwd=tmp_path)
    assert (result.returncode, list(tmp_path.iterdir())) == (2, [])
    assert message in result.stderr
