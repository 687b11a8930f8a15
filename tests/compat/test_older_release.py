"""The tests pass on older DeepSpeed releases, and on the transformers releases that apps pin."""

import os
import sys

import pytest

from ..support import installs
from ..support.processes import in_fresh_process, run
from ..training import runs


def passes(*arguments, path):
    run(
        sys.executable, "-m", "pytest", "-q", *arguments, PYTHONPATH=os.pathsep.join(map(str, path))
    )


def test_the_optimizer_tests_pass_on_the_oldest_release():
    tests = ("tests/optimizers",)
    quick = ("--ignore", "tests/optimizers/test_limits.py")
    quick += ("-k", "not DLPack and not emulator")
    passes(*tests, *quick, path=[installs.our_wheel(installs.OLDEST)])


@pytest.mark.parametrize("version", installs.VERSIONS[1:-1])
def test_each_release_trains_and_resumes(version, tmp_path):
    """`dev.py matrix` checks more, and in CI it takes the oldest and the newest."""
    names, path = ["zero2", "zero3"], installs.our_wheel(version)
    in_fresh_process(runs.follow_and_resume, tmp_path, names, path=path)


def test_the_quantization_tests_pass_on_the_oldest_release_that_has_them():
    path = installs.transformers("4.52.1"), installs.our_wheel("0.16.7")
    passes("tests/quantization", "-k", "not emulator and not portable", path=path)


@pytest.mark.parametrize(
    ("transformers", "deepspeed"),
    [
        ("4.31.0", "0.17.5"),
        ("4.36.2", "0.11.2"),
        ("4.52.1", "0.17.1"),
        ("4.55.4", installs.NEWEST),
    ],
)
def test_the_inference_tests_pass(transformers, deepspeed):
    path = installs.transformers(transformers), installs.our_wheel(deepspeed)
    passes("tests/inference", "-k", "not emulator", path=path)
