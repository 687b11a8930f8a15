"""Runs cells of the training grid under Reflow."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from ..support.processes import in_fresh_process
from ..training.grid import cells, job, run
from ..training.grid.cells import Cell

PLACES = ("3 cpu", "3 cpu cpu", "3 nvme", "3 nvme nvme")
LION = {"type": "Lion", "params": {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.05}}


def cell(place="3 cpu", dtype="fp16", tuning="small buckets", **settings):
    """Small buckets make Reflow compute weights while backward() still runs."""
    return Cell(place=place, dtype=dtype, tuning=tuning, **settings)


def fitted(chosen):
    """Returns the grid's cells, with one of Reflow's values in place of each that it refuses."""
    found = []
    for index, each in enumerate(chosen):
        changes = {
            "place": each.place if each.place in PLACES else PLACES[index % len(PLACES)],
            "dtype": each.dtype if each.dtype == "fp16" else "bf16",
            "optimizer": {"SGD": "AdamW", "Adagrad": "ours"}.get(each.optimizer, each.optimizer),
            "weights": "idle" if each.weights == "routed" else each.weights,
            "tuning": "small buckets" if each.tuning == "round robin" else each.tuning,
        }
        found.append(dataclasses.replace(each, **changes))
    return found


@contextlib.contextmanager
def configured(reflow, optimizer=None):
    """Changes the grid's configs. `reflow` is that block, or None for plain offload."""
    config_of = run.config_of

    def changed(cell, folder):
        config = config_of(cell, folder)
        if reflow is not None:
            config["zero_optimization"]["reflow"] = reflow
        return {**config, "optimizer": optimizer} if optimizer else config

    with mock.patch.object(run, "config_of", changed):
        yield


def _weights_after(cell, folder, reflow, optimizer):
    with configured(reflow, optimizer):
        training = run.Run(cell, folder, seed=0)
        for step in range(job.STEPS):
            if step == job.STEPS_BEFORE_RESUME and cell.resume != "none":
                training = run.resumed(training, folder)
            training.step(step)
    assert ("Reflow" in type(training.engine.optimizer).__name__) == (reflow is not None)
    return training.weights()


def _equal_plain_offload(optimizer):
    def check(cell, folder):
        plain = _weights_after(cell, folder / "plain", None, optimizer)
        ours = _weights_after(cell, folder / "reflow", {}, optimizer)
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)

    return mock.patch.object(run, "check", check)


REFERENCES = {
    "torch": lambda: configured({}),
    "plain Adam": lambda: _equal_plain_offload(None),
    "plain Lion": lambda: _equal_plain_offload(LION),
}


def as_one_rank(chosen, folder, rank=0):
    """Checks cells, by the name of their reference. They have the same number of ranks."""
    failures = {}
    for name, each in chosen.items():
        (own := folder / name.replace(" ", "-")).mkdir(exist_ok=True)
        with REFERENCES[name]():
            if failures := run.as_one_rank(each, own, rank):
                break
    assert not failures, "\n".join(f"{key}\n{value}" for key, value in failures.items())


def require_right(chosen, folder, **variables):
    [ranks] = {each.ranks for listed in chosen.values() for each in listed}

    def start(rank):
        in_fresh_process(as_one_rank, chosen, folder, rank, OMP_NUM_THREADS="1", **variables)

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(start, range(ranks)))


def every_pair(ranks):
    return fitted(each for each in cells.covering() if each.ranks == ranks)
