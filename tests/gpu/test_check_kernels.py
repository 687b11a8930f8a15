"""The GPU check's table of kernels is complete, and its cases launch the kernels that it names."""

import re
import shutil
import sys
from pathlib import Path

from tools import native, targets
from tools.gpu_check import cases, plan
from tools.gpu_check.kernels import GROUPS
from tools.paths import BUILD, ROOT

from ..support import emulator
from ..support.machine import linux_only
from ..support.processes import run


def test_every_kernel_has_a_case():
    sources = (path.read_text("utf-8") for path in ROOT.glob("src/cuda/kernels/**/*.*"))
    defined = re.findall(r"(?<!#define )\bDW_KERNEL\(\s*(\w+)", "".join(sources))
    listed = [kernel for group in GROUPS for kernel in group.kernels]
    assert sorted(listed) == sorted(defined), "Update tools/gpu_check/kernels.py."


def logging_emulator(folder):
    """Builds a driver that prints launches, and leaves every other call to the emulator."""
    compiler, driver = native.zig(targets.find_target(), BUILD).command, folder / "libcuda.so.1"
    source = Path(__file__).with_name("launch_log.cpp")
    run(*compiler, source, "-shared", "-ldl", "-Wl,-soname,libcuda.so.1", "-o", driver)
    patchelf = shutil.which("patchelf", path=Path(sys.executable).parent) or "patchelf"
    run(patchelf, "--add-needed", emulator.path(), driver)
    return driver


@linux_only
@emulator.needs_no_gpu
def test_each_case_launches_its_kernels(tmp_path):
    wanted = {case: g.kernels for g in GROUPS for case in (g.case, g.portable_case)}
    command = plan.pytest_on(list(wanted), "emulator", "--first")
    variables = {"EMULATOR": logging_emulator(tmp_path), cases.LOG_VARIABLE: tmp_path / "log"}
    launches = set(re.findall(r"(?m)^launch (\w+) by (.*)", run(*command, **variables).stderr))
    never_launched = [
        (kernel, case.function)
        for case, kernels in wanted.items()
        for kernel in kernels
        if not any(name == kernel and re.search(case.pattern, test) for name, test in launches)
    ]
    assert never_launched == []
