"""The GPU check's table of kernels is complete, and its cases launch the kernels that it names."""

import re

import pytest

from tools.gpu_check import cases, plan
from tools.gpu_check.kernels import GROUPS
from tools.paths import ROOT

from ..support.processes import run


def test_every_kernel_has_a_case():
    sources = (path.read_text("utf-8") for path in ROOT.glob("src/cuda/kernels/**/*.*"))
    defined = re.findall(r"(?<!#define )\bDW_KERNEL\(\s*(\w+)", "".join(sources))
    listed = [kernel for group in GROUPS for kernel in group.kernels]
    assert sorted(listed) == sorted(defined), "Update tools/gpu_check/kernels.py."


@pytest.mark.cuda
@pytest.mark.needs_simulation
def test_each_case_launches_its_kernels(tmp_path):
    wanted = {case: g.kernels for g in GROUPS for case in (g.case, g.portable_case)}
    command = plan.pytest_on(list(wanted), "cuda", "--first", "-p", "tests.gpu.launch_log")
    printed = run(*command, **{cases.LOG_VARIABLE: tmp_path / "log"}).stdout
    launches = set(re.findall(r"(?m)^launch (\w+) by (.*)", printed))
    never_launched = [
        (kernel, case.function)
        for case, kernels in wanted.items()
        for kernel in kernels
        if not any(name == kernel and re.search(case.pattern, test) for name, test in launches)
    ]
    assert never_launched == []
