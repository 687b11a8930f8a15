"""Trainer saves and resumes a LoRA model, with no engine, with a sharded base and under ZeRO-3."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ..inference.models import RELEASE
from ..support.processes import in_fresh_process
from ..training.runs import CUDA_BACKEND
from . import trainer_runs as runs

NAMES = ("llama", *["mixtral"] * (RELEASE >= (5, 0)))
pytestmark = pytest.mark.by_release


def on_two_ranks(job, *arguments):
    def run(rank):
        in_fresh_process(job, *arguments, rank, 2, DS_ACCELERATOR="cpu", LOCAL_SIZE="1")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))


@pytest.mark.by_system
def test_without_an_engine(tmp_path):
    in_fresh_process(runs.without_an_engine, tmp_path, NAMES, DS_ACCELERATOR="cpu")


@pytest.mark.by_system
def test_one_rank(tmp_path):
    in_fresh_process(runs.on_ranks, tmp_path, NAMES, DS_ACCELERATOR="cpu")


@pytest.mark.cuda
def test_one_rank_on_cuda(tmp_path):
    in_fresh_process(runs.on_ranks, tmp_path, NAMES, 0, 1, CUDA_BACKEND, DS_ACCELERATOR="cuda")


def test_two_ranks(tmp_path):
    on_two_ranks(runs.on_ranks, tmp_path, NAMES)


def test_other_architectures_under_zero3(tmp_path):
    names = ("gpt2", "t5", "wavlm", "bert", *["gpt-oss", "llama4"] * (RELEASE >= (5, 0)))
    in_fresh_process(runs.every_stage, tmp_path, names, DS_ACCELERATOR="cpu")


def test_under_zero_init(tmp_path):
    on_two_ranks(runs.under_zero_init, tmp_path)
