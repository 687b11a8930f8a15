import json
import shutil
import sys
from pathlib import Path

import pytest

from deepwheel.runtime.doctor import command, examine

from ..support import installs
from ..support.processes import run
from .symptoms import supplied

SCRIPTS = Path(sys.executable).parent


def doctor(*words, **variables):
    result = run(SCRIPTS / words[0], *words[1:], "--json", check=False, **variables)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["ok"] else 1)
    return report


def the_failure(report):
    [failure] = [check for check in report["checks"] if not check["ok"]]
    assert not report["ok"]
    assert failure["remedy"] in command.as_text(report)
    return failure


def test_a_healthy_install(tmp_path):
    (tmp_path / "deepspeed.py").write_text("raise SystemExit")  # not the install
    report = doctor("ds_doctor", cwd=tmp_path, OMP_NUM_THREADS="1")
    assert report["ok"], report
    assert {check["name"] for check in report["checks"]} >= supplied()
    assert report["deepspeed"].startswith(f"{installs.NEWEST}+dw.")
    assert report["threads"] == 1
    assert report["instruction_set"] in command.as_text(report)


def test_over_stock():
    report = doctor("deepwheel", "doctor", PYTHONPATH=installs.stock(installs.NEWEST))
    assert report["ok"], report
    assert "deepwheel.activate()" in report["notes"][-1]


def test_stock_has_taken_the_place_of_our_wheel():
    failure = the_failure(doctor("ds_doctor", PYTHONPATH=installs.stock(installs.NEWEST)))
    assert failure["name"] == "deepspeed"
    assert "deepwheel install" in failure["remedy"]


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("print('noise'); raise OSError('no c10.dll')", "no c10.dll"),
        ("import os; print('last words', flush=True); os.abort()", "last words"),
        ("raise SystemExit(0)", "ended with status 0"),
    ],
)
@pytest.mark.parametrize("words", [["ds_doctor"], ["deepwheel", "doctor"]], ids=" ".join)
def test_a_broken_torch(tmp_path, words, source, detail):
    (tmp_path / "torch.py").write_text(source)
    failure = the_failure(doctor(*words, PYTHONPATH=tmp_path))
    assert failure["name"] == "torch"
    assert detail in failure["detail"]


def test_a_torch_that_hangs(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(60)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "no answer" in the_failure(examine.examine(time_limit=2))["detail"]


@pytest.fixture
def site(tmp_path):
    return shutil.copytree(installs.our_wheel(installs.NEWEST), tmp_path / "données 模型")


def test_a_damaged_library(site):
    [library] = (site / "_deepwheel/native").glob("*deepwheel.*")
    library.write_bytes(b"quarantined")
    failure = the_failure(doctor("ds_doctor", PYTHONPATH=site))
    assert failure["name"] == "library"
    assert "Reinstall" in failure["detail"]


def test_an_op_that_gives_a_wrong_result(site):
    op = site / "_deepwheel/ops/fused_lamb.py"
    op.write_text(op.read_text().replace("1 / grad_scale", "2 / grad_scale"))
    failure = the_failure(doctor("ds_doctor", PYTHONPATH=site))
    assert (failure["name"], "is wrong by" in failure["detail"]) == ("fused_lamb", True)


@pytest.mark.parametrize(("typed", "chosen"), [(" SSE2 ", "sse2"), ("", None), ("mmx", None)])
def test_choosing_an_instruction_set(monkeypatch, typed, chosen):
    from deepwheel.runtime.native import library

    monkeypatch.setenv("DEEPWHEEL_ISA", typed)
    choose, known = library.instruction_set.__wrapped__, library.info()
    if typed and chosen not in known.instruction_sets:
        with pytest.raises(ValueError, match=f"DEEPWHEEL_ISA is '{typed}'"):
            choose()
    else:
        assert choose() == (chosen or known.default_instruction_set)
