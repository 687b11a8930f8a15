"""An engine that is interrupted in its step saves a checkpoint that resumes exactly."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from ..clients.loops import OFFLOAD
from ..parts import pipeline
from ..parts.runs import BF16, FP16, config
from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from . import runs
from .signals import handled


def check_every_engine(folder):
    disk = {"offload_optimizer": {"device": "nvme", "nvme_path": str(folder / "swap")}}
    makers = [
        *(partial(runs.plain_engine, 0, **more) for more in ({}, BF16, FP16)),
        partial(runs.plain_engine, 1, **FP16),
        partial(runs.plain_engine, 2),
        *(partial(runs.plain_engine, 3, zero, **BF16) for zero in ({}, OFFLOAD, disk)),
        partial(pipeline.pipeline, config(**runs.TRAINING), stages=1),
    ]
    for number, make in enumerate(makers):
        print(make)  # The last line names the case that failed.
        runs.check_resumes(make, folder / str(number))
    runs.check_forced_exit(folder / "forced")


def test_every_engine_resumes(tmp_path):
    in_fresh_process(check_every_engine, tmp_path)


def leave_a_stuck_rank(folder, rank):
    import deepspeed
    from _deepwheel.native import interrupts

    meeting = (folder / "meeting").as_uri()
    deepspeed.init_distributed("deepwheel", init_method=meeting, rank=rank, world_size=2)
    if rank == 0:
        interrupts.SECONDS_BEFORE_A_REPEAT = 0.1
        for delay in (0.1, 0.6):
            threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
        with handled(), pytest.raises(KeyboardInterrupt), interrupts.deferred():
            torch.distributed.all_reduce(torch.ones(3))
        (folder / "left").touch()
    deadline = time.monotonic() + 30
    while not (folder / "left").exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@linux_only
def test_a_repeated_ctrl_c_leaves_a_collective_that_hangs(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(partial(in_fresh_process, leave_a_stuck_rank, tmp_path), range(2)))
