"""The C++ tests of the file engine: under sanitizers, and against each library that ships."""

import re

import pytest

from tools import native, wine
from tools.paths import BUILD, ROOT
from tools.targets import LINUX_ARM, WINDOWS, find_target

from ..support.machine import linux_only, require, require_program, require_x86_linux
from ..support.processes import run
from .test_native import ARM_ROOT

pytestmark = pytest.mark.slow(group="files")
CASES = sum(path.read_text().count("const Case k") for path in ROOT.glob("tests/files/*.cpp"))


def check(result):
    assert result.returncode == 0, result.stdout
    assert len(re.findall(r"^ok files", result.stdout, re.MULTILINE)) == CASES


def test_on_this_machine(tmp_path):
    check(run(native.zig(find_target(), BUILD).file_test_program(), tmp_path))


@linux_only
@pytest.mark.parametrize("kinds", ["thread", "address,undefined"])
def test_under_sanitizers(kinds, tmp_path):
    compiler = native.sanitizing(require_program("g++"), find_target(), BUILD, kinds)
    # Older ThreadSanitizers cannot cope with the address randomisation of newer kernels.
    check(run("setarch", "-R", compiler.file_test_program(is_standalone=True), tmp_path))


def test_on_emulated_arm(tmp_path):
    qemu = require_program("qemu-aarch64")
    require(ARM_ROOT.exists(), "libc6-arm64-cross")
    check(run(qemu, "-L", ARM_ROOT, native.zig(LINUX_ARM, BUILD).file_test_program(), tmp_path))


def test_the_dll_under_wine(tmp_path):
    require_x86_linux()
    require_program("wine")
    check(wine.call(native.zig(WINDOWS, BUILD).file_test_program(), wine.windows_path(tmp_path)))
