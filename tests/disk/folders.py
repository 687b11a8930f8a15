"""Checks of who owns the swap files, and for how long. Each needs a fresh process."""

import gc
import multiprocessing
import os

import pytest
import torch.distributed as dist

from ..checkpoints.operations import die
from . import runs


def swap_files(folder):
    return set(folder.rglob("*.swp"))


def swap_folders(folder):
    """Two engines with other weights take turns in one nvme_path."""
    config, expected = runs.settings(folder / "swap"), runs.reference_losses()
    first, second = runs.engine_for(config, seed=0), runs.engine_for(config, seed=1)
    for step in range(3):
        runs.train(second, runs.batches()[:1])
        assert runs.train(first, runs.batches()[:1]) == pytest.approx([expected[step]], abs=1e-4)


def swap_release(folder):
    engine = runs.engine_for(runs.settings(folder / "swap"), seed=0)
    runs.train(engine, runs.batches()[:1])
    assert swap_files(folder)
    engine.destroy()
    del engine
    gc.collect()
    assert not list((folder / "swap").iterdir())

    engine = runs.engine_for(runs.settings(folder / "swap", parameters={"max_in_cpu": 10**9}), 0)
    engine.destroy()  # The model lives on, but its weights have moved to memory.
    assert not swap_files(folder)


def after_destroy(folder):
    """The model still has its weights on disk, and the optimizer refuses to go on."""
    engine = runs.engine_for(runs.settings(folder / "swap"), seed=0)
    runs.train(engine, runs.batches()[:1])
    engine.destroy()
    assert swap_files(folder)
    assert not list(folder.rglob("exp_avg*"))
    with pytest.raises(RuntimeError, match="was destroyed"):
        engine.save_checkpoint(str(folder / "saved"))
    assert not (folder / "saved/latest").exists()

    from deepspeed.runtime.zero import GatheredParameters

    plain = runs.model(1)
    with GatheredParameters(list(engine.module.parameters())):
        plain.load_state_dict(engine.module.state_dict())
    loss = runs.loss_of(plain, runs.batches()[0]).item()
    assert loss == pytest.approx(runs.reference_losses()[1], abs=1e-4)


def job(folder, end):
    """Trains in the shared folder, and then returns, raises or is killed."""
    job.engine = runs.engine_for(runs.settings(folder / "swap", parameters=False), seed=1)
    runs.train(job.engine, runs.batches()[:1])
    dist.destroy_process_group()
    if end == "killed":
        die()
    assert end == "returns"


def beside_other_jobs(folder, run_job):
    (notes := folder / "swap/notes.swp").parent.mkdir()
    notes.write_text("the user's")
    engine, expected = runs.engine_for(runs.settings(folder / "swap"), 0), runs.reference_losses()
    runs.train(engine, runs.batches()[:1])
    ours = swap_files(folder)
    for step, end in enumerate(("killed", "returns", "raises"), start=1):
        run_job(folder, end)  # It clears what the one before it left.
        assert swap_files(folder) > ours if end == "killed" else swap_files(folder) == ours
        assert runs.train(engine, runs.batches()[:1]) == pytest.approx([expected[step]], abs=1e-4)

    if hasattr(os, "fork"):  # as a data loader's worker
        (worker := multiprocessing.get_context("fork").Process(target=int)).start()
        worker.join()
        assert swap_files(folder) == ours


CHECKS = (swap_folders, swap_release)
