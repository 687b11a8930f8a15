"""`dev.py matrix --all`: builds and checks a wheel of every DeepSpeed release that we support.

All run in the development environment, each with its wheel unpacked at the head of the path.
"""

from __future__ import annotations

import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from deepwheel.release.build import build
from deepwheel.release.checksums import CHECKSUMS
from deepwheel.release.errors import ReleaseError

from . import matrix_results, wheels
from .matrix_results import FAILED, FOLDER, NOT_RUN, PYTEST, Outcomes
from .paths import ROOT
from .targets import find_target

TESTS = {
    "Training": ("tests/training/test_grid.py::test_the_core",),
    "Inference": (
        "tests/inference/test_generation.py::test_greedy_tokens_through_the_engine_and_the_module",
    ),
}
COLUMNS = ("Builds", "Doctor", *TESTS)
_DOCTOR = "import sys; from _deepwheel.doctor.command import main; sys.exit(main())"
_TIME_LIMIT_SECONDS = 1800


def _published() -> list[str]:
    """Returns the releases from our oldest on, newest first, with any that only the index has."""
    command = [sys.executable, "-m", "pip", "index", "versions", "deepspeed"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not (line := re.search(r"(?m)^Available versions: (.*)", result.stdout)):
        raise SystemExit(f"{result.stderr}pip cannot list DeepSpeed's releases.")
    oldest = min(map(Version, CHECKSUMS))
    found = {each for each in line[1].strip().split(", ") if Version(each) >= oldest}
    return sorted({*found, *CHECKSUMS}, key=Version, reverse=True)


def _python(site: Path, *arguments: str) -> tuple[str, str]:
    """Runs Python with the unpacked wheel, and returns its standard output and error."""
    path = os.pathsep.join(map(str, (site, ROOT / "python")))
    try:
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, "PYTHONPATH": path, "OMP_WAIT_POLICY": "PASSIVE"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIME_LIMIT_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        return "", str(error)
    return result.stdout, result.stderr


def _doctor_outcome(version: str, printed: str) -> str:
    try:
        report = json.loads(printed)
    except ValueError:
        return FAILED
    return "passed" if report["ok"] and report["deepspeed"].startswith(f"{version}+") else FAILED


def _check(version: str, runtime: Path, folder: Path) -> tuple[Outcomes, str]:
    """Returns the release's outcomes, and all that its checks printed."""
    site, report = folder / "site", folder / "report.xml"
    try:
        wheel = build(version, folder=folder, runtime=runtime, sdist=wheels.sdist(version))
    except ReleaseError as error:
        return {"Builds": FAILED}, str(error)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    doctor = _python(site, "-c", _DOCTOR, "--json")
    options = ("-m", "not cuda", f"--junitxml={report}", f"--basetemp={folder / 'tests'}")
    tests = _python(site, "-m", *PYTEST, *options, *itertools.chain(*TESTS.values()))
    tested = matrix_results.outcomes(TESTS, report.read_bytes() if report.exists() else b"<none/>")
    found = {"Builds": "passed", "Doctor": _doctor_outcome(version, doctor[0]), **tested}
    return found, "".join((*doctor, *tests))


def table(versions: Sequence[str], results: dict[str, Outcomes]) -> str:
    """Returns one row for each run of releases, newest first, with one series and one outcome."""

    def series_and_outcomes(version: str) -> tuple[str, ...]:
        found = results.get(version, {})
        return version.rpartition(".")[0], *(found.get(each, NOT_RUN) for each in COLUMNS)

    rows = []
    for (_, *found), alike in itertools.groupby(versions, series_and_outcomes):
        newest, *older = alike
        rows.append([f"{older[-1]} to {newest}" if older else newest, str(1 + len(older)), *found])
    return matrix_results.markdown_table(["DeepSpeed", "Releases", *COLUMNS], rows)


def _environment() -> str:
    packages = " and ".join(
        f"{each} {metadata.version(each)}" for each in ("torch", "transformers")
    )
    return (
        f"They ran on {platform.system()}, with Python {platform.python_version()}, {packages}.\n"
    )


def main(words: Sequence[str]) -> None:
    """Checks the releases that the words name, such as 0.14.2 or 0.19, or else all of them."""
    versions = _published()
    starts = tuple(f"{word.removeprefix('ds')}." for word in words) or ("",)
    if not (chosen := [each for each in versions if f"{each}.".startswith(starts)]):
        raise SystemExit(f"No release has that number. They are {', '.join(versions)}.")
    runtime = wheels.runtime_wheel(find_target())
    FOLDER.mkdir(parents=True, exist_ok=True)

    def try_one(version: str) -> Outcomes:
        start = time.monotonic()
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            found, log = _check(version, runtime, Path(folder))
        (FOLDER / f"ds{version}.log").write_text(log, encoding="utf-8")
        seconds = time.monotonic() - start
        print(f"{version}: {matrix_results.verdict(found)} ({seconds:.0f} s)", flush=True)
        return found

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        results = dict(zip(chosen, pool.map(try_one, chosen)))

    every = matrix_results.kept("releases", results, is_partial=bool(words))
    matrix_results.write_page("releases", f"{table(versions, every)}\n{_environment()}")
    matrix_results.end_if_failed(results)
    if new := [each for each in chosen if each not in CHECKSUMS]:
        print(f"Add {', '.join(new)} to python/deepwheel/release/checksums.py.")
