import sys

from tools.paths import ROOT

from ..support.machine import require_x86_linux
from ..support.processes import run


def test_the_gpu_check_runs_from_its_bundle(tmp_path):
    require_x86_linux()
    run(sys.executable, "-m", "tools.gpu_bundle")
    run(sys.executable, ROOT / "dist/gpu-check.zip", cwd=tmp_path, PIP_NO_INDEX=1)
    report = (tmp_path / "gpu-report.txt").read_text(encoding="utf-8")
    assert (
        "gpu-check-" in report.partition("== setup: doctor")[2].partition("==")[0]
    )  # its own wheel
    assert "x torch" in report
    assert "x stock" in report.partition("== inference: beside stock")[2]
    assert "differ from stock" in report.partition("== quantizers: beside stock")[2]
