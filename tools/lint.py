"""Runs every linter, in the development environment."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import changes, corrections, includes, native, wine
from .paths import ROOT
from .stages import stage
from .targets import LINUX, LINUX_ARM, WINDOWS, Target

SCRIPTS = Path(sys.executable).parent
_DIFFER_ON_WINDOWS = ("fiber", "memory", "layer_windows")


def passes(program: str, *arguments: str | Path, **variables: str) -> bool:
    command, env = [SCRIPTS / program, *arguments], {**os.environ, **variables}
    result = subprocess.run(
        command, cwd=ROOT, env=env, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def includes_run_one_way() -> bool:
    faults = includes.against_the_layers()
    print(*faults, sep="\n", end="\n" if faults else "")
    return not faults


def zig_headers(target: Target) -> list[str]:
    """Returns flags that show clang-tidy zig's system headers, whatever this machine has."""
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
    """Lists every unit for Linux, and for the other targets those whose code differs there."""
    tests = (*native.test_units(), *native.file_test_units(), *native.emulator_units())
    jobs = [(LINUX, unit) for unit in (*native.library_units(LINUX), *tests)]
    jobs += [(LINUX_ARM, unit) for unit in native.library_units(LINUX_ARM) if unit.variant]
    jobs += [
        (WINDOWS, unit) for unit in native.library_units(WINDOWS) if "platform" in unit.source.parts
    ]
    jobs += [(WINDOWS, unit) for unit in tests if unit.source.stem in _DIFFER_ON_WINDOWS]
    if sys.platform == "linux":  # Elsewhere its headers are not installed.
        jobs.append((LINUX, native.cuda_runtime_unit()))
    return [*jobs, (WINDOWS, wine.PROCESS_PRNG)]


def is_affected(unit: native.Unit, files: Collection[str] | None) -> bool:
    """Whether a change to the files can alter clang-tidy's verdict. None stands for all files."""
    if files is None or changes.changes_every_unit(files):
        return True
    forced = [Path(flag) for flag in unit.flags if flag.endswith(".h")]  # by -include
    read = set().union(*map(includes.closure, [unit.source, *forced]))
    return any(ROOT / each in read for each in files)


def tidy(job: tuple[Target, native.Unit]) -> bool:
    target, unit = job
    flags = (*native.common_flags(), *unit.flags, *zig_headers(target))
    return passes("clang-tidy", "--quiet", unit.source, "--", *flags)


def _quick_checks(fix: bool) -> dict[str, bool]:
    cpp = [
        path
        for folder in ("include", "src", "tests")
        for suffix in ("h", "cpp", "cu")
        for path in native.sources(f"{folder}/**/*.{suffix}")
    ]
    return {
        "ruff check": passes("ruff", "check", *(["--fix"] if fix else [])),
        "ruff format": passes("ruff", "format", *([] if fix else ["--diff"])),
        "clang-format": passes("clang-format", *(["-i"] if fix else ["-n", "-Werror"]), *cpp),
        "mypy": passes("mypy"),
        "imports": passes("lint-imports", PYTHONPATH=str(ROOT / "python")),
        "includes": includes_run_one_way(),
        "corrections": corrections.is_current(rewrite=fix),
    }


def run(*, is_whole: bool, fix: bool) -> bool:
    """Runs every linter on all code, but clang-tidy by default only where files have changed."""
    changed = None if is_whole else changes.changed_for("clang-tidy")
    jobs = [(target, unit) for target, unit in tidy_jobs() if is_affected(unit, changed)]
    with stage(f"Lint, with clang-tidy on {len(jobs)} of {len(tidy_jobs())} units"):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            quick = pool.submit(_quick_checks, fix)
            if fix:
                quick.result()  # clang-tidy must not read a file that is being rewritten.
            is_tidy = not jobs or changes.run_and_record(
                "clang-tidy", lambda: all([*pool.map(tidy, jobs)])
            )
        results = {**quick.result(), "clang-tidy": is_tidy}
        for name, passed in results.items():
            print(f"{name:14}{'ok' if passed else 'FAILED'}")
    return all(results.values())


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py lint")
    parser.add_argument("--fix", action="store_true", help="reformat, and apply ruff's fixes")
    parser.add_argument("--all", action="store_true", help="give clang-tidy unchanged files too")
    options = parser.parse_args()
    return not run(is_whole=options.all, fix=options.fix)


if __name__ == "__main__":
    sys.exit(main())
