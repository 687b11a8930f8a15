"""Finds which slow checks must run again, because their files have changed since they passed.

A slow check is a group of tests, or clang-tidy. Its result depends on few files, so it is left out
while those are as they were at its last recorded pass.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable, Collection

from .paths import ROOT

RECORD = ROOT / ".ci/last-passes"  # on each line, a check and the commit on which it last passed

# Each entry is the start of a path. A group's own test files count too.
_TOOLCHAIN = ("requirements-dev.txt", "tools/native.py", "tools/ninja_build.py", "tools/targets.py")
_CPP = (*_TOOLCHAIN, "include/", "src/api/", "src/core/", "src/platform/", "tests/native/harness")
_RUNTIME = "python/deepwheel/runtime/"

GROUPS = {
    # The C++ tests: here, under ASan and UBSan, on qemu's old x86 processors, and under Wine
    "kernels": (*_CPP, "src/", "tests/native/", "tests/emulator/", "tools/wine.py"),
    # The Arm build, and the C++ tests under qemu
    "arm": (*_CPP, "src/cpu/", "src/math/", "tests/native/", "tools/selection.py"),
    # The file engine with injected faults: here, under sanitizers, under Wine and on Arm
    "files": (*_CPP, "src/io/", "tests/files/", "tools/wine.py"),
    # That each fix is still needed, and the exchange of checkpoints with a compiled stock DeepSpeed
    "compat": (
        *(
            "requirements-dev.txt",
            "python/deepwheel/release/matrix.py",
            "tests/compat/",
            "tests/clients/",
        ),
        *(f"{_RUNTIME}compat/", f"{_RUNTIME}ops/whole_step.py", "tests/training/runs.py"),
    ),
    # The whole training grid on each older release that is listed
    "grid": (
        *("requirements-dev.txt", "python/deepwheel/release/matrix.py", "tests/training/grid/"),
        *(f"{_RUNTIME}compat/{each}" for each in ("training/", "offload/", "update/")),
        *(f"{_RUNTIME}compat/fixes/{each}.py" for each in ("training", "update")),
    ),
    # A kill and a failure at each file operation of a save, for each writer, also under Wine
    "checkpoints": (
        *("requirements-dev.txt", "tests/checkpoints/", "tests/stored/"),
        *(f"{_RUNTIME}compat/{each}" for each in ("checkpoints/", "fixes/checkpoints.py")),
    ),
    # The install from git, the whole release, its page, NVIDIA's wheels and the newest Python
    "packaging": (
        *("requirements-dev.txt", "pyproject.toml", "tools/", "tests/release/", ".github/"),
        *("python/deepwheel/cli.py", "python/deepwheel/release/", f"{_RUNTIME}nvidia/"),
    ),
    # The source build under Wine, and the Arm wheel's Python under qemu
    "foreign": (
        *_TOOLCHAIN,
        "pyproject.toml",
        "tools/nvrtc.py",
        "tools/device_code.py",
        "tools/wheel_",
    ),
    # The examples, and the rehearsal of the GPU check
    "examples": ("requirements-dev.txt", "bench/", "examples/", "tools/gpu_", "tests/gpu/check_"),
}


def _git(*arguments: str) -> list[str] | None:
    """Returns what git prints, split at NULs, or None where there is no git or no such history."""
    if not (git := shutil.which("git")):
        return None
    result = subprocess.run([git, *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    return None if result.returncode else [each for each in result.stdout.split("\0") if each]


def changed_since(commit: str) -> set[str] | None:
    """Returns the files that differ from a commit, new and deleted ones too, or None if unknown."""
    tracked = _git("diff", "-z", "--name-only", "--no-renames", "--relative", commit, "--")
    new = _git("ls-files", "-z", "--others", "--exclude-standard")
    return None if tracked is None or new is None else {*tracked, *new}


def _last_passes() -> dict[str, str]:
    words = RECORD.read_text(encoding="utf-8").split() if RECORD.exists() else []
    return dict(zip(words[::2], words[1::2]))


def changed_for(check: str) -> set[str] | None:
    """Returns the files that have changed since a check last passed, or None if that is unknown."""
    commit = _last_passes().get(check)
    return changed_since(commit) if commit else None


def files_marked(marker: str) -> list[str]:
    """Returns the test files that use a pytest marker, such as `by_system` or `slow(group=...)`."""
    text = f"pytest.mark.{marker}".encode()
    files = (path for path in ROOT.glob("tests/**/test_*.py") if text in path.read_bytes())
    return sorted(path.relative_to(ROOT).as_posix() for path in files)


def depends_on(group: str, files: Collection[str] | None) -> bool:
    """Whether a slow group depends on any of the files. None stands for all files."""
    inputs = (*GROUPS[group], *files_marked(f'slow(group="{group}")'))
    return files is None or any(each.startswith(inputs) for each in files)


def changes_every_unit(files: Collection[str]) -> bool:
    """Whether the files change clang-tidy's rules or flags."""
    rules = (*_TOOLCHAIN, "tools/lint.py")
    return any(each in rules or each.endswith(".clang-tidy") for each in files)


def _clean_commit() -> str | None:
    """Returns the commit that the working tree is, or None if it has changes or no history."""
    head, files = _git("rev-parse", "HEAD"), changed_since("HEAD")
    is_clean = files is not None and files <= {RECORD.relative_to(ROOT).as_posix()}
    return head[0].strip() if head and is_clean else None


def run_and_record(check: str, passes: Callable[[], bool]) -> bool:
    """Runs a slow check, and records a pass if the tree was one commit throughout.

    Only a run with CI set counts, since any other may skip tests for want of a tool.
    """
    commit = _clean_commit()
    if not passes():
        return False
    if commit and commit == _clean_commit() and os.environ.get("CI"):
        lines = sorted({**_last_passes(), check: commit}.items())
        RECORD.write_bytes("".join(f"{name} {value}\n" for name, value in lines).encode())
    return True
