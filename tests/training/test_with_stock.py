"""Checkpoints go between a stock DeepSpeed, with its own compiled ops, and ours."""

import os
import sysconfig

import pytest
import torch

from tools.paths import BUILD

from ..support import installs
from ..support.machine import linux_only, require_program
from ..support.processes import in_fresh_process
from . import runs

NAMES = ("zero2", "zero3")


def three_steps(folder, is_stock, first):
    """Saves after the first three, or resumes for the last three. Returns all of its losses."""
    import deepspeed

    assert deepspeed.__git_branch__.startswith("deepwheel") != is_stock
    deepspeed.comm.torch.build_shm_op = lambda: None  # a minute of compiling, for no use here
    builder = deepspeed.ops.op_builder.CPUAdamBuilder
    flags = builder.cxx_args
    builder.cxx_args = lambda self: [*flags(self), "-O0", "-g0"]  # to compile sooner
    runs.join(folder / ("stock" if is_stock else "ours"))
    losses = {}
    for name in NAMES:
        engine, data = runs.engine_for(name, seed=int(not first)), runs.batches()
        assert engine.basic_optimizer.ds_opt_adam.__file__.endswith(".so") == is_stock
        if first:
            runs.train(engine, data[:3], is_ours=not is_stock)
            engine.save_checkpoint(str(folder / name))
        else:
            engine.load_checkpoint(str(folder / name))
        losses[name] = runs.train(engine, data[3:], is_ours=not is_stock)
    return losses


@linux_only
@pytest.mark.slow(group="compat")
@pytest.mark.xdist_group("stock")
@pytest.mark.parametrize("stock_saves", [True, False])
def test_a_checkpoint_resumes_to_the_same_losses(tmp_path, stock_saves):
    require_program("g++")
    stock = {
        "path": installs.stock(installs.NEWEST),
        "TORCH_EXTENSIONS_DIR": str(BUILD / "stock-ops"),
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),  # for ninja
    }
    curves = []
    for is_stock in (stock_saves, not stock_saves):
        (tmp_path / ("stock" if is_stock else "ours")).mkdir()
        where = stock if is_stock else {}
        curves.append(in_fresh_process(three_steps, tmp_path, is_stock, not curves, **where))
    torch.testing.assert_close(*curves, rtol=0, atol=1e-5)
