"""Muon, ZenFlow, activation checkpointing and exports. The fixes' checks hold the quickest runs."""

import random

import pytest
import torch

from deepwheel.runtime.compat.features.selective import Schedule, _index_of
from deepwheel.runtime.compat.fixes import parts, training
from deepwheel.runtime.compat.training.pieces import Piece

from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from ..support.releases import needs_release
from . import export_runs, muon_runs, recompute_runs, zenflow_runs
from .networks import check_an_idle_layer, engine_for, on_ranks

slow = pytest.mark.slow(group="compat")
RANKS = [1, pytest.param(2, marks=linux_only)]
MUON = pytest.param(muon_runs, marks=needs_release(">=0.17.6"), id="muon")
ZENFLOW = pytest.param(zenflow_runs, marks=needs_release(">=0.17.5"), id="zenflow")
EXPORT = pytest.param(export_runs, id="export")
RECOMPUTE = pytest.param(recompute_runs, id="recompute")


@slow
@pytest.mark.parametrize("ranks", RANKS)
@pytest.mark.parametrize("runs", [MUON, ZENFLOW, EXPORT, RECOMPUTE])
def test_every_run_follows_torch(tmp_path, runs, ranks):
    on_ranks(ranks, runs.follow_all, tmp_path, list(runs.RUNS))


@slow
@pytest.mark.parametrize("runs", [MUON, ZENFLOW])
def test_a_run_on_disk_follows_torch(tmp_path, runs):
    on_ranks(1, runs.follow_on_disk, tmp_path)


@slow
@linux_only
@pytest.mark.parametrize("runs", [MUON, ZENFLOW])
def test_a_stock_checkpoint_resumes(tmp_path, runs):
    (saved := tmp_path / "saved").mkdir()
    skipped = [fix.name for fix in (*training.FIXES, *parts.FIXES)] + ["muon-step", "zenflow"]
    on_ranks(2, runs.save_for_later, saved, DEEPWHEEL_SKIP_FIXES=" ".join(skipped))
    on_ranks(2, runs.resume_from_stock, tmp_path, saved)


def zenflows_rules(folder):
    zenflow_runs.equal_adamw_at_the_limits(folder)
    zenflow_runs.update_by_the_gradients(folder)
    zenflow_runs.refuse_what_cannot_run(folder)
    export_runs.export_zenflow(folder)


@needs_release(">=0.17.5")
def test_zenflows_limits_defaults_refusals_and_export(tmp_path):
    on_ranks(1, zenflows_rules, tmp_path)


@slow
def test_checkpoints_free_their_arguments_and_train_under_zero(tmp_path):
    in_fresh_process(recompute_runs.let_go_of_arguments, tmp_path)
    on_ranks(1, recompute_runs.train_under_zero, tmp_path)


def run_on_a_gpu(folder):
    import deepspeed

    deepspeed.init_distributed()
    recompute_runs.let_go_of_arguments(folder)
    recompute_runs.follow_all(folder, ["cpu"])
    muon_runs.follow_all(folder / "muon", ["offload"])
    zenflow_runs.follow_all(folder / "zenflow", ["stage 2"])
    export_runs.follow_all(folder, ["fp16"])


@pytest.mark.cuda
@needs_release(">=0.17.6")
def test_each_feature_on_a_gpu(tmp_path):
    in_fresh_process(run_on_a_gpu, tmp_path, DS_ACCELERATOR="cuda")


@slow
@pytest.mark.parametrize("way", ["without_names", "by_script", "what_the_optimizer_lacks"])
def test_an_unusual_export(tmp_path, way):
    on_ranks(1, getattr(export_runs, f"export_{way}"), tmp_path)


@slow
@needs_release(">=0.13")
def test_an_export_from_disk(tmp_path):
    on_ranks(1, export_runs.export_from_disk, tmp_path)


def test_a_piece_finds_its_share_of_the_selected_columns():
    draw = random.Random(0)
    for _ in range(200):
        rows, width, offset = draw.randint(1, 6), draw.randint(1, 6), draw.randint(0, 9)
        start = draw.randint(0, rows * width)
        length = draw.randint(0, rows * width - start)
        columns = sorted(draw.sample(range(width), draw.randint(1, width)))
        piece = Piece(None, torch.Size([rows, width]), start, length, offset)
        expected = [offset + at for at in range(length) if (start + at) % width in columns]
        assert _index_of(piece, torch.tensor(columns)).tolist() == expected


def test_no_gradient_waits_past_a_selection_or_its_interval():
    draw = random.Random(0)
    for _ in range(200):
        update, warm_up = draw.randint(1, 5), draw.randint(0, 5)
        schedule, waiting = Schedule(0.1, warm_up, draw.choice([0, 5, 7]), update, 1), 0
        for step in range(warm_up, 40):
            assert not (waiting and schedule.selects_at(step))
            waiting = 0 if schedule.updates_at(step) else waiting + 1
            assert waiting < update


def leave_idle_layers(folder):
    check_an_idle_layer(engine_for(muon_runs.MUON, {"stage": 2}))
    check_an_idle_layer(zenflow_runs.zenflow_engine({"stage": 2}, zenflow_runs.USUAL))


@slow
@needs_release(">=0.17.6")
def test_an_idle_layer_stays_as_it_is(tmp_path):
    on_ranks(1, leave_idle_layers, tmp_path)
