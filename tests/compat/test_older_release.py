"""Reruns tests on older releases of DeepSpeed and transformers, and in the matrix's corners."""

import os
import sys

import pytest

from tools import matrix
from tools.changes import files_marked
from tools.matrix_rows import ROWS

from ..support import installs
from ..support.machine import require_x86_linux
from ..support.processes import run

pytestmark = pytest.mark.rerun
OLDEST_CORNER, NEWEST_CORNER = (row for row in ROWS if row.is_corner)


def passes(folders, path):
    """Runs the tests in those folders that are marked by_release, with these packages first."""
    tests = [each for each in files_marked("by_release") if each.split("/")[1] in folders]
    command = (sys.executable, "-m", "pytest", "-q", "-m", "by_release and not cuda", *tests)
    run(*command, PYTHONPATH=os.pathsep.join(map(str, path)))


@pytest.mark.parametrize(
    "row",
    [OLDEST_CORNER, pytest.param(NEWEST_CORNER, marks=pytest.mark.slow(group="packaging"))],
    ids=lambda row: row.name,
)
def test_a_corner_of_the_matrix(row):
    require_x86_linux()
    assert matrix.try_in_turn([row]) == {row.name: dict.fromkeys(row.checks, "passed")}


def test_the_optimizers_and_small_ops_on_the_oldest_release():
    passes(["optimizers", "layers", "disk"], path=[installs.our_wheel(installs.OLDEST)])


@pytest.mark.slow(group="checkpoints")
@pytest.mark.parametrize("version", [installs.OLDEST, "0.17.5"])
def test_the_checkpoint_tests_pass(version):
    passes(["checkpoints", "stored"], path=[installs.our_wheel(version)])


def test_the_quantization_tests_pass_on_an_older_release():
    path = installs.transformers("4.52.1"), installs.our_wheel(installs.OLDEST_WITH_LINEAR)
    passes(["quantization"], path)


@pytest.mark.slow(group="compat")
def test_the_quantization_tests_pass_on_the_first_release_with_init():
    passes(["quantization"], [installs.our_wheel("0.14.5")])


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
    passes(["inference"], path)
