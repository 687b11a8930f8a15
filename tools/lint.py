"""Runs every linter, in the development environment."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import includes, native, wine
from .paths import ROOT
from .targets import LINUX, LINUX_ARM, WINDOWS, Target

SCRIPTS = Path(sys.executable).parent


def passes(program: str, *arguments: str | Path) -> bool:
    command = [SCRIPTS / program, *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    if result.returncode:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def includes_run_one_way() -> bool:
    faults = includes.against_the_layers()
    print(*faults, sep="\n", end="\n" if faults else "")
    return not faults


def zig_headers(target: Target) -> list[str]:
    """Makes clang-tidy see what zig compiles against, whatever this machine has."""
    lib = native.package_folder("ziglang") / "lib"
    cpu = target.zig_triple.partition("-")[0]
    if target.is_windows:
        triple, system = f"{cpu}-windows-gnu", ["any-windows-any"]
    else:
        triple, family = f"{cpu}-linux-gnu", cpu.removesuffix("_64")
        system = [f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"]
    libcxx = {"ABI_VERSION": 1, "ABI_NAMESPACE": "__1", "HAS_THREADS": 1, "HAS_MONOTONIC_CLOCK": 1}
    libcxx.update(HAS_LOCALIZATION=1, HAS_WIDE_CHARACTERS=1, HAS_RANDOM_DEVICE=1, HAS_UNICODE=1)
    libcxx.update(
        HARDENING_MODE="_LIBCPP_HARDENING_MODE_NONE", PSTL_BACKEND_SERIAL=1, HAS_FILESYSTEM=1
    )
    return [
        *(f"--target={triple}", "-nostdlibinc", "-D__GLIBC_MINOR__=17"),
        *(f"-D_LIBCPP_{name}={value}" for name, value in libcxx.items()),
        *(f"-isystem{lib / name / 'include'}" for name in ("libcxx", "libcxxabi")),
        *(f"-idirafter{lib / 'libc/include' / name}" for name in system),
    ]


def tidy_jobs() -> list[tuple[Target, native.Unit]]:
    """Every unit for Linux, and for the other targets those whose code differs there."""
    tests = (*native.test_units(), *native.file_test_units(), *native.emulator_units())
    jobs = [(LINUX, unit) for unit in (*native.library_units(LINUX), *tests)]
    jobs += [(LINUX_ARM, unit) for unit in native.library_units(LINUX_ARM) if unit.variant]
    jobs += [
        (WINDOWS, unit) for unit in native.library_units(WINDOWS) if "platform" in unit.source.parts
    ]
    jobs += [(WINDOWS, unit) for unit in tests if unit.source.stem in ("fiber", "layer_windows")]
    return [*jobs, (WINDOWS, wine.PROCESS_PRNG)]


def tidy(job: tuple[Target, native.Unit]) -> bool:
    target, unit = job
    flags = (*native.common_flags(), *unit.flags, *zig_headers(target))
    return passes("clang-tidy", "--quiet", unit.source, "--", *flags)


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py lint")
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's fixes")
    fix = parser.parse_args().fix
    cpp = [
        path
        for folder in ("include", "src", "tests")
        for suffix in ("h", "cpp", "cu")
        for path in native.sources(f"{folder}/**/*.{suffix}")
    ]
    results = {
        "ruff check": passes("ruff", "check", *(["--fix"] if fix else [])),
        "ruff format": passes("ruff", "format", *([] if fix else ["--diff"])),
        "clang-format": passes("clang-format", *(["-i"] if fix else ["-n", "-Werror"]), *cpp),
        "mypy": passes("mypy"),
        "imports": passes("lint-imports"),
        "includes": includes_run_one_way(),
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results["clang-tidy"] = all(list(pool.map(tidy, tidy_jobs())))
    for name, passed in results.items():
        print(f"{name:14}{'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
