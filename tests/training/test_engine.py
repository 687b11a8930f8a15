"""Whole training runs through DeepSpeed's engine, with nothing on PATH."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ..features import reflow_runs
from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import is_release
from . import runs


@pytest.mark.by_system
def test_every_optimizer_follows_torch_and_resumes(tmp_path):
    # Reflow shares this process, since another would take long to start under Wine.
    more = [reflow_runs.run_on_this_system] if is_release(">=0.20.2") else []
    in_fresh_process(runs.follow_and_resume, tmp_path, list(runs.RUNS), None, more, PATH="")


@linux_only
def test_two_ranks_follow_one_process_with_the_whole_batch(tmp_path):
    def losses_of(rank):
        return in_fresh_process(runs.one_of_two_ranks, tmp_path, rank, PATH="", OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(2) as pool:
        means = [sum(pair) / 2 for pair in zip(*pool.map(losses_of, (0, 1)))]
    expected = runs.reference_losses("zero2", runs.batches(2 * runs.BATCH))
    assert means == pytest.approx(expected, abs=1e-4)
