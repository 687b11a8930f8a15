"""What needs a whole other system: the source build on Windows, and the Arm wheel's Python."""

import json
import shlex
import shutil
import sys

import pytest

from tools import conda, native, wheels, wine
from tools.paths import ROOT
from tools.targets import LINUX_ARM

from ..support.installs import for_windows
from ..support.machine import require, require_program, require_x86_linux
from ..support.processes import run
from . import zig_relay
from .test_native import ARM_ROOT
from .windows import succeeds

pytestmark = pytest.mark.slow(group="foreign")
DOCTOR = ("-c", "from _deepwheel.doctor.command import main; exit(main())", "--json")
ARM_TORCH = "2.8.0"  # On PyPI, later ones bring gigabytes of CUDA.
ARM_TESTS = (
    "tests/optimizers/test_steps.py::test_every_type_in_one_step",
    "tests/disk/test_training.py::test_a_run_follows_torch_and_resumes[float32]",
    "tests/inference/test_generation.py::test_beams_with_few_rows",
)


def test_the_source_builds_under_wine(tmp_path):
    require_x86_linux()
    require_program("wine")
    tomllib = pytest.importorskip("tomllib")
    clone, ignored = tmp_path / "my clone é", shutil.ignore_patterns(".*", "build", "dist")
    shutil.copytree(ROOT, clone, ignore=ignored)
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["build-system"]["requires"]
    tools = for_windows("build-windows", *(each for each in needs if "ziglang" not in each))
    source, built, *path = map(
        wine.windows_path, (clone, tmp_path / "built", tmp_path / "zig", tools)
    )
    build = (
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        source,
        "--wheel-dir",
        built,
    )
    with zig_relay.serving(native.package_folder("ziglang"), tmp_path / "zig") as relay:
        # One image shows that NVRTC runs there.
        succeeds(
            wine.python(), *build, **relay, PYTHONPATH=";".join(path), TORCH_CUDA_ARCH_LIST="8.6"
        )

    [runtime] = (tmp_path / "built").glob("deepwheel-*-win_amd64.whl")
    command = ("build", "--runtime", runtime, "--sdist", wheels.sdist(), "-o", tmp_path)
    run(sys.executable, "-m", "deepwheel", *command)
    shutil.unpack_archive(next(tmp_path.glob("deepspeed-*.whl")), tmp_path / "site", "zip")
    report = json.loads(
        succeeds(wine.PYTHON, *DOCTOR, PYTHONPATH=wine.windows_path(tmp_path / "site"))
    )
    assert (report["ok"], report["cuda_images"]) == (True, ["sm_80"])


def test_the_arm_wheel_under_qemu(tmp_path):
    require_x86_linux()
    require(ARM_ROOT.exists(), "libc6-arm64-cross")
    qemu = (require_program("qemu-aarch64"), "-L", str(ARM_ROOT), "-cpu", "cortex-a76")
    python = conda.install_python("3.11", home := tmp_path / "python", "linux-aarch64")
    # A script takes Python's place, so that its child processes start qemu too.
    real = shlex.quote(str(python.resolve()))
    python.unlink()
    python.write_text(f'#!/bin/sh\nexec {shlex.join(qemu)} -0 "$0" {real} "$@"\n')
    python.chmod(0o755)
    wanted = (wheels.deepspeed_wheel(LINUX_ARM), f"torch=={ARM_TORCH}", "transformers", "pytest")
    for_arm = ("--python-platform=aarch64-manylinux_2_28", "--python-version=3.11")
    install = (sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable)
    run(*install, *for_arm, "--target", home / "lib/python3.11/site-packages", *wanted)

    report = json.loads(run(python, *DOCTOR).stdout)
    assert (report["platform"], report["instruction_set"]) == ("linux-aarch64", "neon")
    run(python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not cuda", *ARM_TESTS)
