"""The tests pass on the oldest DeepSpeed, and on the transformers releases that apps pin."""

import os
import sys

import pytest

from ..support import installs
from ..support.processes import run


def passes(*arguments, path):
    run(
        sys.executable, "-m", "pytest", "-q", *arguments, PYTHONPATH=os.pathsep.join(map(str, path))
    )


def test_the_optimizer_and_engine_tests_pass_on_the_oldest_release():
    tests = ("tests/optimizers", "tests/training/test_engine.py")
    quick = ("--ignore", "tests/optimizers/test_limits.py")
    quick += ("-k", "not DLPack and not emulator and not two_ranks")
    passes(*tests, *quick, path=[installs.our_wheel(installs.OLDEST)])


def test_the_disk_tests_pass_on_the_oldest_release():
    passes("tests/disk/test_training.py", path=[installs.our_wheel(installs.OLDEST)])


def test_the_quantization_tests_pass_on_the_oldest_release():
    path = installs.transformers("4.52.1"), installs.our_wheel(installs.OLDEST)
    passes("tests/quantization", "-k", "not emulator and not portable", path=path)


@pytest.mark.parametrize(
    ("transformers", "deepspeed"),
    [
        ("4.31.0", installs.OLDEST),
        ("4.36.2", installs.NEWEST),
        ("4.52.1", installs.OLDEST),
        ("4.55.4", installs.NEWEST),
    ],
)
def test_the_inference_tests_pass(transformers, deepspeed):
    path = installs.transformers(transformers), installs.our_wheel(deepspeed)
    passes("tests/inference", "-k", "not emulator", path=path)
