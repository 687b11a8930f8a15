"""The C++ tests: under sanitizers, and against each library that ships."""

import functools
import re
from pathlib import Path

import pytest

from tools import native, wine
from tools.paths import BUILD
from tools.targets import LINUX, LINUX_ARM, WINDOWS, find_target

from ..support.machine import linux_only, require, require_program, require_x86_linux
from ..support.processes import run

EMULATED = {"emulator", "backwards"}
ARM_ROOT = Path("/usr/aarch64-linux-gnu")


@functools.cache
def program_for(target):
    return native.zig(target, BUILD).test_program()


def check(result, expected_default=None):
    """Returns the executors on which every test passed."""
    assert result.returncode == 0, result.stdout
    default = re.search(r"^default (\w+)", result.stdout, re.MULTILINE)[1]
    executors = set(re.findall(r"^ok (\w+)", result.stdout, re.MULTILINE))
    assert default in executors
    assert default == (expected_default or default)
    return executors


def test_on_this_machine():
    assert check(run(program_for(find_target()))) >= EMULATED


@linux_only
def test_under_address_and_undefined_behaviour_sanitizers():
    compiler = native.sanitizing(require_program("g++"), find_target(), BUILD, "address,undefined")
    assert check(run(compiler.test_program())) >= EMULATED


@pytest.mark.parametrize(
    ("processor", "default", "usable"),
    [
        ("Nehalem", "sse2", {"sse2"}),
        ("Haswell", "avx2", {"sse2", "avx2"}),
        ("Haswell,-xsave", "sse2", {"sse2"}),  # The system does not save the wide registers.
    ],
)
def test_on_an_emulated_x86(processor, default, usable):
    require_x86_linux()
    result = run(require_program("qemu-x86_64"), "-cpu", processor, program_for(LINUX), "--cpu")
    assert check(result, default) == usable


def test_on_emulated_arm():
    qemu = require_program("qemu-aarch64")
    require(ARM_ROOT.exists(), "libc6-arm64-cross")
    check(run(qemu, "-L", ARM_ROOT, "-cpu", "cortex-a53", program_for(LINUX_ARM), "--cpu"), "neon")


def test_the_dll_under_wine():
    require_x86_linux()
    require_program("wine")
    assert check(wine.call(program_for(WINDOWS))) >= EMULATED
