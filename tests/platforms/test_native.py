"""The C++ tests: under sanitizers, and against each library that ships."""

import functools
import re
from pathlib import Path

import pytest
import torch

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


def passed_on(result):
    """Returns the library's default instruction set, and the executors that passed every case."""
    assert result.returncode == 0, result.stdout
    default = re.search(r"^default (\w+)", result.stdout, re.MULTILINE)[1]
    return default, set(re.findall(r"^ok (\w+)", result.stdout, re.MULTILINE))


def check_on_this_processor(result):
    """torch's own probe of the processor says which instruction sets must have been used."""
    names = {"AVX512": ["sse2", "avx2", "avx512"], "AVX2": ["sse2", "avx2"]}
    baseline = ["neon"] if find_target() is LINUX_ARM else ["sse2"]
    usable = names.get(torch.backends.cpu.get_cpu_capability(), baseline)
    assert passed_on(result) == (usable[-1], {*usable, *EMULATED})


@pytest.mark.slow(group="kernels")
def test_on_this_machine():
    check_on_this_processor(run(program_for(find_target())))


@linux_only
@pytest.mark.slow(group="kernels")
def test_under_address_and_undefined_behaviour_sanitizers():
    compiler = native.sanitizing(require_program("g++"), find_target(), BUILD, "address,undefined")
    check_on_this_processor(run(compiler.test_program()))


@pytest.mark.parametrize(
    ("processor", "default", "usable"),
    [
        ("Nehalem", "sse2", {"sse2"}),
        ("Haswell", "avx2", {"sse2", "avx2"}),
        ("Haswell,-xsave", "sse2", {"sse2"}),  # The system does not save the wide registers.
    ],
)
@pytest.mark.slow(group="kernels")
def test_on_an_emulated_x86(processor, default, usable):
    require_x86_linux()
    result = run(require_program("qemu-x86_64"), "-cpu", processor, program_for(LINUX), "--cpu")
    assert passed_on(result) == (default, usable)


@pytest.mark.slow(group="arm")
@pytest.mark.parametrize("processor", ["cortex-a53", "cortex-a76"])  # The second has dotprod.
def test_on_emulated_arm(processor):
    qemu = require_program("qemu-aarch64")
    require(ARM_ROOT.exists(), "libc6-arm64-cross")
    result = run(qemu, "-L", ARM_ROOT, "-cpu", processor, program_for(LINUX_ARM), "--cpu")
    assert passed_on(result) == ("neon", {"neon"})


@pytest.mark.slow(group="kernels")
def test_the_dll_under_wine():
    require_x86_linux()
    require_program("wine")
    check_on_this_processor(wine.call(program_for(WINDOWS)))
