"""Reflow trains to plain torch's weights, and to plain offload's bit for bit."""

import dataclasses
import os

import pytest

from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import needs_release
from . import reflow_grid, reflow_runs
from .networks import on_ranks
from .reflow_grid import cell, every_pair, require_right

pytestmark = needs_release(">=0.20.2")
slow = pytest.mark.slow(group="compat")

ONE_RANK = {
    "torch": [
        cell(accumulation="three", clip=0.2, weights="idle", scheduler="config", groups="two"),
        cell("3 nvme nvme", event="overflow", weights="idle", resume="whole", optimizer="ours"),
    ],
    "plain Lion": [cell("3 cpu cpu", "bf16", accumulation="by hand after backward")],
}
TWO_RANKS = [
    cell(weights="lora twice", event="overflow in a bias", clip=0.2, resume="rewind", ranks=2),
    cell("3 nvme", "bf16", weights="idle", accumulation="by hand", resume="through .data", ranks=2),
]


def for_the_same_bits(one, reference):
    """Plain offload sums its norms in another order, and would step torch's AdamW itself."""
    optimizer = "ours" if one.optimizer in ("AdamW", "callable") else one.optimizer
    return dataclasses.replace(
        one,
        clip=0.0,
        resume="whole" if one.resume == "other clipping" else one.resume,
        optimizer="config AdamW" if reference == "plain Lion" else optimizer,
    )


@linux_only
def test_one_rank(tmp_path):
    require_right(ONE_RANK, tmp_path)


@linux_only
def test_two_ranks(tmp_path):
    require_right({"torch": TWO_RANKS}, tmp_path)


@linux_only
@pytest.mark.skipif(not os.environ.get("REFLOW_GRID"), reason="takes minutes: set REFLOW_GRID=1")
@pytest.mark.parametrize(
    ("reference", "ranks"), [("torch", 1), ("torch", 2), ("plain Adam", 1), ("plain Lion", 1)]
)
def test_the_whole_grid(tmp_path, reference, ranks):
    chosen = every_pair(ranks)
    if reference != "torch":
        chosen = [for_the_same_bits(each, reference) for each in chosen]
    require_right({reference: chosen}, tmp_path)


@slow
@linux_only
def test_ranks_that_run_different_layers_are_refused(tmp_path):
    on_ranks(2, reflow_runs.refuse_different_layers, tmp_path)


def outside_the_grid(folder):
    reflow_runs.overlap_backward()
    reflow_runs.follow_unusual_loops()
    reflow_runs.exchange_checkpoints(folder)
    reflow_runs.resume_lion_from_a_universal_checkpoint(folder)
    reflow_runs.refuse_what_cannot_run()
    reflow_runs.place_threads()


@linux_only
def test_unusual_loops_checkpoints_refusals_and_threads(tmp_path):
    on_ranks(1, outside_the_grid, tmp_path)


def on_a_gpu(folder):
    chosen = [cell(accumulation="three", weights="idle", event="overflow", resume="whole")]
    reflow_grid.as_one_rank({"torch": chosen}, folder)
    reflow_runs.overlap_backward()
    reflow_runs.send_in_chunks()


@pytest.mark.cuda
def test_on_a_gpu(tmp_path):
    in_fresh_process(on_a_gpu, tmp_path, DS_ACCELERATOR="cuda")
