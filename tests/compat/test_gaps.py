"""Every op of DeepSpeed's is either supplied, or listed with what to do instead."""

import re

import pytest
from _deepwheel import gaps, ops

from tools.paths import ROOT

from ..support import installs


@installs.versions(pytest.mark.slow(group="compat"))
def test_no_op_is_passed_over(version):
    folder = installs.our_wheel(version) / "deepspeed/ops/op_builder"
    text = "".join(
        path.read_text("utf-8") for path in (*folder.glob("*.py"), *folder.glob("cpu/*.py"))
    )
    names = set(re.findall(r"\bNAME = ['\"](\w+)", text)) - {"deepspeed_not_implemented"}
    assert len(names) > 15
    assert names - ops.SUPPLIED.keys() <= {gap.op for gap in gaps.GAPS}


def test_the_docs_list_every_op_and_every_gap():
    page = (ROOT / "docs/ops.md").read_text(encoding="utf-8")
    assert [op for op in ops.SUPPLIED if f"`{op}`" not in page] == []
    assert [g for g in gaps.GAPS if f"| `{g.op}` | {g.needed_by} | {g.instead} |" not in page] == []
