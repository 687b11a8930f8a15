"""A swap folder belongs to one engine, and goes when its owner does."""

import sys

import pytest

from ..support.processes import in_fresh_process, run
from . import folders

JOB = "import pathlib, sys, tests.disk.folders as f; f.job(pathlib.Path(sys.argv[1]), sys.argv[2])"


def run_job(folder, end):
    result = run(sys.executable, "-c", JOB, folder, end, check=False)
    assert (result.returncode == 0) == (end == "returns"), result.stderr


@pytest.mark.by_system
def test_jobs_share_a_path_and_leave_nothing(tmp_path):
    in_fresh_process(folders.beside_other_jobs, tmp_path, run_job)
    assert [each.name for each in (tmp_path / "swap").iterdir()] == ["notes.swp"]


@pytest.mark.by_release
def test_the_model_outlives_its_engine(tmp_path):
    in_fresh_process(folders.after_destroy, tmp_path)
