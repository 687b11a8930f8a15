"""The installed commands, run as a user runs them."""

import json
import sysconfig
from pathlib import Path

from ..support.processes import run
from .symptoms import supplied

SCRIPTS = Path(sysconfig.get_path("scripts"))


def test_the_doctor_passes_every_op():
    report = json.loads(run(SCRIPTS / "ds_doctor", "--json").stdout)
    assert report["ok"]
    assert len(report["checks"]) > 10


def test_the_report_lists_our_ops():
    result = run(SCRIPTS / "ds_report")
    rows = [line for line in result.stdout.splitlines() if "[YES]" in line and "[OKAY]" in line]
    assert {row.split()[0] for row in rows} == supplied()
    assert "FAIL" not in result.stdout
    assert "Traceback" not in result.stderr
