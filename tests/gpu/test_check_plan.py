"""The GPU check's plan for a machine with a GPU, which the rehearsal does not use."""

import argparse
from dataclasses import replace
from pathlib import Path

import pytest

from tools.gpu_check import main, outcomes, plan, report, toolkit
from tools.gpu_check.kernels import KERNELS
from tools.gpu_check.process import GRACE
from tools.gpu_check.steps import Kind
from tools.paths import ROOT

from ..support.machine import linux_only

pytestmark = linux_only

FILES = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("tests/*/*.py")]
MACHINE = plan.Machine(Path("folder"), [*FILES, "wheels/deepspeed-1.whl"], sanitizer="sanitizer")
STEPS = plan.whole_plan(MACHINE)


def test_kernels_and_headline_timings_fit_even_if_each_takes_its_limit():
    first, count = len(plan.preparation(MACHINE)), len(plan.headline(MACHINE))
    shared = [step for step in STEPS[first : first + count] if step.kind is not Kind.TIMING]
    timings = STEPS[first + len(shared) : first + count]
    assert {kernel for step in shared for kernel in step.kernels} == set(KERNELS)
    assert [step.part for step in timings] == ["inference", "optimizers", "quantizers", "layers"]
    assert len(shared) <= main.MAX_JOBS
    worst = max(step.seconds for step in shared) + outcomes.REPEAT_SECONDS
    worst += sum(step.seconds for step in timings) + sum(GRACE.values())
    setup = 90
    assert setup + worst <= plan.DEADLINE_SECONDS < 9.5 * 60


def test_each_test_file_has_its_own_process():
    files = [[word for word in s.command if word in FILES] for s in STEPS if s.kind is Kind.TESTS]
    assert {len(each) for each in files} == {1}
    assert ["tests/inference/test_caches.py"] in files
    assert ["tests/disk/test_locked.py"] in files


@pytest.mark.parametrize("tool", report.SANITIZERS)
def test_the_sanitizer_covers_our_kernels_and_no_others(tool):
    steps = [step for step in STEPS if tool in step.command]
    assert {kernel for step in steps for kernel in step.kernels} == set(KERNELS)
    for step in steps:
        assert {word[4:] for word in step.command if word.startswith("kne=")} == set(KERNELS)


@pytest.mark.parametrize(
    "part", ["optimizers", "inference", "quantizers", "layers", "disk", "ranks"]
)
def test_one_part_comes_with_its_setup_and_what_it_needs(part):
    chosen = plan.select(STEPS, main.make_parser().parse_args(["--only", part]).only, None)
    assert {step.part for step in chosen} - {"stock"} == {"setup", part}
    assert {title for step in chosen for title in step.needs} <= {step.title for step in chosen}


def test_a_later_command_can_continue_on_another_machine():
    bare = plan.whole_plan(replace(MACHINE, sanitizer=None, toolkit=toolkit.Toolkit(("nvcc",))))
    assert [step.title for step in bare] == [step.title for step in STEPS]
    assert bare[-1].skip_reason == "stock's build needs nvcc"
    numbers = {7, 9, 10, 11, len(STEPS)}
    assert main.step_numbers(report.as_ranges(numbers)) == numbers
    titles = [step.title for step in plan.select(STEPS, None, {len(STEPS)}) if step.part != "setup"]
    assert titles == ["stock: unpack", "quantizers: build stock", "quantizers: beside stock"]


@pytest.mark.parametrize("text", ["", "3,", "9-7", "x", "1-2-3"])
def test_a_bad_list_of_steps_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="such as 3,7-9"):
        main.step_numbers(text)


def test_stock_needs_headers_and_takes_them_from_torchs_wheels(tmp_path):
    def add(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch(0o755)

    def find():
        return toolkit.find(str(tmp_path / "cuda/bin"), [tmp_path / "site"], tmp_path / "links")

    assert find().missing == ("nvcc",)
    add("cuda/bin/nvcc", "cuda/bin/c++", "cuda/include/cusparse.h", "cuda/include/cusolverDn.h")
    assert find().missing == ("curand.h", "curand_kernel.h", "cublas_v2.h", "libcurand.so")
    wheel = "site/nvidia/cu13"
    add(*(f"{wheel}/include/{name}" for name in toolkit.HEADERS), f"{wheel}/lib/libcurand.so.10")
    found = find()
    assert found.missing == ()
    assert found.variables["CPLUS_INCLUDE_PATH"] == str(tmp_path / wheel / "include")
    link = Path(found.variables["LIBRARY_PATH"], "libcurand.so")
    assert link.samefile(tmp_path / wheel / "lib/libcurand.so.10")
