"""Lists the steps of the check, with the most valuable first.

Commands run in the folder into which the bundle is unpacked.
"""

from __future__ import annotations

import fnmatch
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from . import packages
from .kernels import GROUPS, KERNELS, Case
from .report import SANITIZERS
from .steps import Kind, Step
from .toolkit import Toolkit

DEADLINE_SECONDS = 555

# Each part's folder under tests/, and the `-k` expression for its rehearsal.
PARTS = {
    "inference": ("inference", "host"),
    "optimizers": ("optimizers", "host"),
    "quantizers": ("quantization", "host"),
    "layers": ("layers", "host"),
    "disk": ("disk", "share_one_list"),
    "ranks": ("distributed", "opens_no_socket"),
}
SETUP = "setup"

PYTHON = sys.executable
PIP = (PYTHON, "-m", "pip", "install", "-q", "--no-index")
PYTEST = (
    *(PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", f"{__package__}.plugin"),
    *("--tb=short", "--no-summary"),  # The plugin prints each failure when it happens.
    "--capture=sys",  # What native code prints before a crash must reach the report.
)
SHARING = {"OMP_NUM_THREADS": "2"}  # for steps that run side by side
NEEDS_GPU = "it needs a GPU"


@dataclass(frozen=True)
class Machine:
    folder: Path
    files: Sequence[str]  # in the bundle
    has_gpu: bool = True
    sanitizer: str | None = None
    toolkit: Toolkit = field(default_factory=Toolkit)


def preparation(machine: Machine) -> list[Step]:
    """Returns the steps that every other step needs. They are the same on every machine."""
    missing = [
        name for name, module in packages.REQUIRED.items() if not importlib.util.find_spec(module)
    ]
    [wheel] = fnmatch.filter(machine.files, "wheels/deepspeed-*.whl")
    names = (each.partition("==")[0] for each in packages.CLIENTS)
    clients = [path for name in names for path in fnmatch.filter(machine.files, f"wheels/{name}-*")]
    requirements = (*PIP, "--find-links", "wheels", "--target", "site", *missing)
    none_missing = "" if missing else "none is missing"
    return [
        Step(SETUP, "find the GPU", 180, (PYTHON, "-m", f"{__package__}.probe")),
        Step(SETUP, "requirements", 180, requirements, skip_reason=none_missing),
        Step(SETUP, "install", 180, (*PIP, "--no-deps", "--target", "ours", wheel, *clients)),
    ]


def pytest_on(cases: Sequence[Case], keyword: str, *options: str) -> tuple[str, ...]:
    paths = dict.fromkeys(case.path for case in cases)
    selections = (f"--select={case.pattern}" for case in cases)
    return (*PYTEST, *paths, "-k", keyword, *selections, *options)


def _kernel_steps(machine: Machine, part: str) -> Iterator[Step]:
    groups = [group for group in GROUPS if group.part == part]
    if machine.has_gpu:
        for group in groups:
            command = pytest_on([group.case], "cuda")
            name = f"kernel {' '.join(group.kernels)}"
            yield Step(part, name, 90, command, Kind.KERNEL, SHARING, kernels=group.kernels)
    elif groups:  # Imports take most of a rehearsal's time, so a part's cases share a process.
        command = pytest_on([group.portable_case for group in groups], "host", "--first")
        kernels = tuple(kernel for group in groups for kernel in group.kernels)
        yield Step(part, "kernels", 90, command, Kind.KERNEL, SHARING, kernels=kernels)


def _timing(part: str, seconds: int, *arguments: str, name: str = "timings") -> Step:
    module = "bench.layers" if part == "layers" else f"bench.gpu_{part}"
    return Step(part, name, seconds, (PYTHON, "-m", module, *arguments), Kind.TIMING)


def headline(machine: Machine) -> list[Step]:
    """Returns the steps that give each kernel its verdict, and the main timings."""
    return [
        *(step for part in PARTS for step in _kernel_steps(machine, part)),
        Step(SETUP, "doctor", 90, (PYTHON, str(machine.folder / "ours/bin/ds_doctor"))),
        _timing("inference", 110),
        _timing("optimizers", 60),
        _timing("quantizers", 60),
        _timing("layers", 70),
    ]


def _test_steps(machine: Machine, part: str) -> Iterator[Step]:
    def tests(name: str, seconds: int, *arguments: str) -> Step:
        return Step(part, name, seconds, (*PYTEST, *arguments), Kind.TESTS, SHARING)

    folder, rehearsed = PARTS[part]
    paths = sorted(fnmatch.filter(machine.files, f"tests/{folder}/test_*.py"))
    if machine.has_gpu:
        yield from (tests(Path(path).name, 240, path, "-k", "cuda") for path in paths)
    else:
        selections = (f"--select=^{re.escape(path)}" for path in paths)
        step = tests("test files", 240, *paths, "-k", rehearsed, *selections, "--first")
        yield replace(step, kind=Kind.KERNEL)  # Here it is a failure if no case matches.
    if part == "optimizers":
        hardware = "tests/gpu/test_on_hardware.py"
        streams = tests("streams and graphs", 120, hardware, "-k", "not training")
        yield streams if machine.has_gpu else replace(streams, skip_reason=NEEDS_GPU)
        if machine.has_gpu:
            yield tests("offloaded updates", 240, "tests/update/test_update.py", "-m", "cuda")
        on_cpu = ("tests/training/test_engine.py", "-k", "not two_ranks")
        yield tests("training", 240, *((hardware, "-k", "training") if machine.has_gpu else on_cpu))


def _sanitizer_steps(machine: Machine, part: str) -> Iterator[Step]:
    groups = [group for group in GROUPS if group.part == part]
    reason = "" if machine.sanitizer else "there is no compute-sanitizer on PATH"
    for tool in SANITIZERS if groups else ():
        command = (
            *(machine.sanitizer or "compute-sanitizer", "--tool", tool, "--error-exitcode", "1"),
            *("--report-api-errors", "no", "--print-limit", "20"),
            # Instrumenting torch's kernels too would take most of the time.
            *(word for kernel in KERNELS for word in ("--kernel-name", f"kne={kernel}")),
            *pytest_on([group.portable_case for group in groups], "cuda"),
        )
        yield Step(
            part,
            tool,
            180,
            command,
            Kind.SANITIZER,
            # Without torch's cache each tensor is its own allocation, so an overrun leaves it.
            variables={**SHARING, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            kernels=tuple(kernel for group in groups for kernel in group.kernels),
            skip_reason=reason if machine.has_gpu else NEEDS_GPU,
        )


def _stock_steps(machine: Machine) -> list[Step]:
    """Returns the comparisons with stock DeepSpeed. The builds run side by side, before them."""
    missing = machine.toolkit.missing if machine.has_gpu else ()
    reason = f"stock's build needs {', '.join(missing)}" if missing else ""
    extract = (PYTHON, "-m", "tarfile", "--filter", "data", "-e", "stock.tar.gz", "stock")
    unpack = Step("stock", "unpack", 60, extract)
    install = (*PIP, "--no-deps", "--find-links", "older-wheels", "--target", "older")
    older = Step("inference", "older transformers", 60, (*install, *packages.OLDER_TRANSFORMERS))
    builds, timings = [], []
    for part in ("inference", "optimizers", "quantizers"):
        needs, variables = [unpack.title], dict(machine.toolkit.variables)
        if part == "inference":
            needs.append(older.title)
            variables["PYTHONPATH"] = python_path(machine.folder, "older")
        timing = _timing(part, 150, "--stock", "stock", name="beside stock")
        build = Step(part, "build stock", 360, (*timing.command, "--build-only"))
        build = replace(build, variables=variables, needs=tuple(needs))
        if machine.has_gpu:
            needs.append(build.title)
        builds.append(build if machine.has_gpu else replace(build, skip_reason=NEEDS_GPU))
        timings.append(replace(timing, variables=variables, needs=tuple(needs)))
    steps = [unpack, older, *builds, *timings]
    return [replace(step, skip_reason=step.skip_reason or reason) for step in steps]


def python_path(folder: Path, *first: str) -> str:
    ours = (str(folder / name) for name in (*first, "ours", "site"))
    return os.pathsep.join([*ours, *filter(None, [os.environ.get("PYTHONPATH")])])


def whole_plan(machine: Machine) -> list[Step]:
    """Returns every step. A step has the same number on every machine with a GPU."""
    more = _timing("inference", 150, "indextts", "gpt2", name="timings of other models")
    offload = _timing("optimizers", 120, "--offload", name="offload timings")
    steps = [
        *preparation(machine),
        *headline(machine),
        *(step for part in PARTS for step in _test_steps(machine, part)),
        *(step for part in PARTS for step in _sanitizer_steps(machine, part)),
        offload,
        more if machine.has_gpu else replace(more, skip_reason=NEEDS_GPU),
        *_stock_steps(machine),
    ]
    return [replace(step, number=number) for number, step in enumerate(steps, 1)]


def select(steps: list[Step], part: str | None, numbers: set[int] | None) -> list[Step]:
    """Returns the chosen steps, with the setup and whatever else they need."""
    chosen = [
        step
        for step in steps
        if step.part == SETUP
        or (part in (None, step.part) and (numbers is None or step.number in numbers))
    ]
    titles = {title for step in chosen for title in (step.title, *step.needs)}
    return [step for step in steps if step.title in titles]
