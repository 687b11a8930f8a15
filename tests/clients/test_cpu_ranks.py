"""Trainer and accelerate on two CPU ranks give plain torch's result on the whole batch."""

import importlib
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

from tools.paths import ROOT

from ..support.machine import linux_only
from ..support.processes import in_fresh_process, run
from ..training import runs
from . import loops, ranks

pytestmark = [linux_only, pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU")]
slow = pytest.mark.slow(group="compat")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def after(first, job):
    first()
    job()


def on_two_ranks(first, job):
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    def start(rank):
        in_fresh_process(after, first, job, RANK=rank, LOCAL_RANK=rank, **shared)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(start, "01"))


def nothing():
    assert "deepspeed" not in sys.modules


def start_deepspeed():
    importlib.import_module("deepspeed").init_distributed()


def make_a_state():
    """As a script does that logs before it has a plugin."""
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    early = PartialState()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(zero_stage=1))
    loader = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(4), 1))
    assert early.process_index == int(os.environ["RANK"])
    assert [each.item() for each in loader] == [early.process_index, early.process_index + 2]


@pytest.mark.parametrize(
    ("first", "stage"),
    [
        (nothing, 2),
        pytest.param(start_deepspeed, 3, marks=slow),
        pytest.param(make_a_state, 0, marks=slow),
    ],
)
def test_accelerate(first, stage, tmp_path):
    on_two_ranks(first, partial(ranks.with_accelerate, tmp_path, stage))


@slow
@pytest.mark.parametrize(("stage", "use_cpu"), [(3, True), (2, False)])
def test_trainer(stage, use_cpu, tmp_path):
    runs.model().save_pretrained(tmp_path / "base")
    on_two_ranks(nothing, partial(ranks.with_trainer, tmp_path, stage, use_cpu))


LAUNCHERS = {
    "deepspeed": "deepspeed.launcher.runner --num_gpus=2 --master_addr=127.0.0.1 "
    "--master_port={port} --module",
    "torchrun": "torch.distributed.run --nproc_per_node=2 --master_addr=127.0.0.1 "
    "--master_port={port} --module",
    "accelerate": "accelerate.commands.launch --use_deepspeed --num_processes=2 "
    "--main_process_ip=127.0.0.1 --main_process_port={port} --deepspeed_config_file={config} "
    "--module",
}


@slow
@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher(name, tmp_path):
    (config := tmp_path / "config.json").write_text('{"zero_optimization": {"stage": 2}}')
    words = [each.format(port=free_port(), config=config) for each in LAUNCHERS[name].split()]
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    variables = {"LOCAL_SIZE": 2, "OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo"}
    run(sys.executable, "-m", *words, ranks.__name__, tmp_path, PYTHONPATH=path, **variables)


def states_that_are_not_ours():
    import deepspeed
    from accelerate import PartialState

    loops.join_as_second_of_two()

    def state():
        loops.forget_state()
        return dict(vars(PartialState()))

    with mock.patch.object(PartialState, "__init__", PartialState.__init__.__wrapped__):
        stock = state()
    assert state() == stock

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    deepspeed.init_distributed()
    with mock.patch.object(deepspeed.get_accelerator(), "device_name", return_value="cuda"):
        with mock.patch.object(PartialState, "__init__", PartialState.__init__.__wrapped__):
            stock = state()
        assert state() == stock


def test_a_state_without_deepspeed_or_for_a_gpu_is_left_alone():
    in_fresh_process(states_that_are_not_ours)
