import importlib
import importlib.util
import os
import shutil
import sys

import pytest
from packaging.specifiers import SpecifierSet

from deepwheel.release.checksums import CHECKSUMS
from deepwheel.runtime.compat.fixes import FIXES
from deepwheel.runtime.compat.startup.probes import has_nvidia_driver

from ..support import installs
from ..support.processes import in_fresh_process
from ..training.grid.faults import FAULTS
from . import symptoms


def releases_to_try(fix):
    """The newest that it applies to, a usual one if possible. With ALL_RELEASES=1, all listed."""
    usual, listed, tried = (
        list(SpecifierSet(fix.releases).filter(each))
        for each in (installs.USUAL, installs.VERSIONS, CHECKSUMS)
    )
    if os.environ.get("ALL_RELEASES") and listed:
        return listed
    return [(usual or listed or tried)[0]]


def is_quick(name, version):
    """The ordinary run has the newest release's checks, less those that are the grid's core."""
    return version == installs.NEWEST and name not in FAULTS


# Another fix hides these faults from their checks, though other optimizers or models meet them.
HIDDEN_BY = {
    "offload-sums": "two-pass-update",
    "zero3-sums": "two-pass-update",
    "swap-buffers": "two-pass-update",
    "swap-names": "two-pass-update",
    "zero3-buckets": "bucket-size",
}

NEED_TRANSFORMERS = ("injection", "hybrid-engine", "weight-quantization", "linear-clients")

SLOW = pytest.mark.slow(group="compat")
CASES = [
    pytest.param(fix.name, version, marks=() if is_quick(fix.name, version) else SLOW)
    for fix in FIXES
    for version in releases_to_try(fix)
]


def run_check(name):
    if name not in NEED_TRANSFORMERS:
        sys.modules["transformers"] = None  # Older releases would spend seconds importing it.
    symptoms.CHECKS[name]()


def check_fix(name, version, folder, skipped):
    if name in ("no-df", "triton-cache", "no-home") and not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")
    if name == "quiet-cpu" and has_nvidia_driver():
        pytest.skip("needs a machine with no NVIDIA driver")
    if name == "clean-exit" and sys.platform != "linux":
        pytest.skip("only Linux tells whether a thread is busy")

    variables = {"DS_ACCELERATOR": None} if name == "quiet-cpu" else {}
    variables.update(DEEPWHEEL_SKIP_FIXES=skipped, TRITON_CACHE_DIR=str(folder))
    in_fresh_process(run_check, name, path=installs.our_wheel(version), **variables)


@pytest.mark.parametrize(("name", "version"), CASES)
def test_a_fix_works(name, version, tmp_path):
    check_fix(name, version, tmp_path, skipped="")


@pytest.mark.slow(group="compat")
@pytest.mark.parametrize(("name", "version"), CASES)
def test_a_fix_is_needed(name, version, tmp_path):
    skipped = f"{name} {HIDDEN_BY[name]}" if name in HIDDEN_BY else name
    with pytest.raises(AssertionError):
        check_fix(name, version, tmp_path, skipped=skipped)


def import_deepspeed():
    importlib.import_module("deepspeed")


@pytest.mark.parametrize(
    ("file", "old", "new", "fix"),
    [
        ("ops/op_builder/builder.py", "def jit_load(", "def compile(", "builders"),
        ("ops/lamb/fused_lamb.py", "def step(self,", "def step(self, novel=1,", "fused-lamb-step"),
        ("ops/lion/cpu_lion.py", "from cpuinfo import", "from os import name as", "no-cpuinfo"),
    ],
)
def test_a_fix_whose_target_is_gone_fails_loudly(tmp_path, file, old, new, fix):
    shutil.copytree(installs.our_wheel(installs.NEWEST), tmp_path / "site")
    path = tmp_path / "site" / "deepspeed" / file
    path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(RuntimeError, match=f"fix '{fix}' does not fit"):
        in_fresh_process(import_deepspeed, path=tmp_path / "site")


def test_skipping_an_unknown_fix_is_an_error():
    with pytest.raises(ValueError, match="names no-such, but the fixes are builders"):
        in_fresh_process(import_deepspeed, DEEPWHEEL_SKIP_FIXES=" Report, NO-SUCH")
