"""A checkpoint saved without the fixes to training resumes with them, to the same weights."""

import sys

import pytest
import torch

from deepwheel.runtime.compat.fixes import training

from ..support import installs
from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from . import runs
from .grid import job, run
from .grid.cells import Cell

# Stock gets these right from the checkpoint on, so the two runs must agree.
CELLS = [
    Cell("0", groups="one empty"),
    Cell("0", "bf16", groups="two"),
    Cell("1", "bf16 summed in fp32"),
    Cell("2", optimizer="Adagrad"),
    Cell("2 cpu", "fp16", optimizer="ours", groups="one empty", scheduler="callable"),
    Cell("3", weights="tied", groups="two", scheduler="config"),
    Cell("3 cpu cpu", "bf16", weights="lora reentrant"),
    Cell("3 nvme", "fp16", weights="frozen"),
]


def second_halves(folder, *, saves):
    """Returns each cell's last weights. It saves halfway, or else starts from that checkpoint."""
    sys.modules["transformers"] = None
    (own := folder / str(saves)).mkdir()
    runs.join(own)
    found = {}
    with run.swapping_small_tensors():
        for index, cell in enumerate(CELLS):
            if "nvme" in cell.place and run.is_release("<0.13"):
                continue
            each, saved = run.Run(cell, own / str(index), int(not saves)), str(folder / str(index))
            for step in range(job.STEPS_BEFORE_RESUME if saves else 0):
                each.step(step)
            (each.engine.save_checkpoint if saves else each.engine.load_checkpoint)(saved)
            for step in range(job.STEPS_BEFORE_RESUME, job.STEPS):
                each.step(step)
            found[str(cell)] = {name: value.tolist() for name, value in each.weights().items()}
    return found


def save(folder):
    return second_halves(folder, saves=True)


def resume(folder):
    return second_halves(folder, saves=False)


@linux_only
@pytest.mark.slow(group="grid")
@pytest.mark.parametrize("version", [installs.OLDEST, "0.17.5", installs.NEWEST])
def test_it_resumes(tmp_path, version):
    path, skipped = installs.our_wheel(version), ",".join(fix.name for fix in training.FIXES)
    expected = in_fresh_process(save, tmp_path, path=path, DEEPWHEEL_SKIP_FIXES=skipped)
    actual = in_fresh_process(resume, tmp_path, path=path)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
