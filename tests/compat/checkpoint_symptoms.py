"""Symptom checks for the fixes that keep checkpoints whole."""

import os
import pickle
import sys
from unittest import mock

import pytest
import torch

from ..checkpoints import outputs, runs, universal
from ..checkpoints.runs import NEW, OLD
from ..support.processes import run
from ..support.releases import is_release


def saved_engine(folder, writer="default"):
    runs.save(engine := runs.train(runs.engine_for(writer), OLD), folder)
    return runs.train(engine, NEW - OLD)


def atomic_save(folder):
    engine = saved_engine(folder)
    with pytest.raises(Exception, match=r"(?i)pickle|local object"):
        runs.save(engine, folder, client_state={"function": lambda: 0})
    assert runs.resume(engine, folder) == OLD


def checked_load(folder):
    engine = saved_engine(folder)
    [file] = folder.glob("last/*optim_states.pt")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{file.name} is damaged"):
        engine.load_checkpoint(str(folder))
    assert runs.train(engine, 1).global_steps == NEW + 1


def torch_load(folder):
    engine = saved_engine(folder)
    assert runs.resume(engine, folder) == OLD
    torch.save(os.getcwd, file := folder / "code.pt")
    with pytest.raises(pickle.UnpicklingError, match=r"holds \w+\.getcwd"):
        engine.checkpoint_engine.load(str(file))

    whole = folder / "whole.pt"
    run(sys.executable, folder / "zero_to_fp32.py", folder, whole, PYTHONPATH=sys.path[0])
    [file] = whole.glob("*.bin") if is_release(">=0.15.3") else [whole]
    assert torch.load(file)["2.weight"].shape == (runs.NARROW,) * 2


def writer_stages(folder):
    saved_engine(folder, "replica")
    assert runs.resume(runs.engine_for(seed=1), folder) == OLD


def writer_retry(folder):
    engine = saved_engine(folder, "fast")
    from deepspeed.io import FastFileWriter

    full = mock.Mock(side_effect=OSError(28, "No space"))
    with mock.patch.object(FastFileWriter, "close", full), pytest.raises(OSError, match="No space"):
        runs.save(engine, folder)
    runs.save(engine, folder)
    assert runs.resume(engine, folder) == NEW


def universal_convert(folder):
    universal.save_and_convert(folder, "disk")
    assert len(list(folder.glob("universal/zero/*/exp_avg.pt"))) == 6


def universal_resume(folder):
    universal.save_and_convert(folder, "memory")
    universal.resume(folder, "disk")


def atomic_convert(folder):
    outputs.save_both(folder)
    outputs.export(folder, "old")
    with (
        mock.patch.object(torch, "save", outputs.write_half),
        pytest.raises(OSError, match="No space"),
    ):
        outputs.export(folder, "new")
    assert outputs.exported_step(folder / "out") == OLD


CHECKS = (
    atomic_convert,
    universal_convert,
    universal_resume,
    atomic_save,
    checked_load,
    torch_load,
    writer_stages,
    writer_retry,
)
