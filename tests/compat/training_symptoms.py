"""Symptom checks of the fixes to the engine and ZeRO. Each runs cells of the training grid."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from ..training.grid import run
from ..training.grid.faults import FAULTS


def _check_of(name, cells):
    def check(folder):
        ranks = cells[0].ranks
        if ranks == 1:
            assert not run.as_one_rank(cells, folder, 0)
            return
        if "fork" not in multiprocessing.get_all_start_methods():
            pytest.skip("needs fork")
        with ProcessPoolExecutor(ranks, multiprocessing.get_context("fork")) as pool:
            assert not any(
                pool.map(run.as_one_rank, [cells] * ranks, [folder] * ranks, range(ranks))
            )

    check.__name__ = name
    return check


CHECKS = tuple(_check_of(name, cells) for name, cells in FAULTS.items())
