"""How a run starts: plain python, accelerate, Trainer and the launcher."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from tools.paths import ROOT

from ..support.machine import linux_only
from ..support.processes import in_fresh_process, run
from ..training import runs
from .test_collectives import lacks_gloo

LAUNCHER = (sys.executable, "-c", "from deepspeed.launcher.runner import main; main()")
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


def backend_after(arguments, is_windows=False, mpi_size=None):
    import deepspeed
    from _deepwheel.compat.startup import ranks

    ranks.IS_WINDOWS |= is_windows
    world = SimpleNamespace(COMM_WORLD=SimpleNamespace(Get_size=lambda: mpi_size))
    sys.modules["mpi4py"] = mpi_size and SimpleNamespace(MPI=world)
    with mock.patch("deepspeed.comm.comm.mpi_discovery", side_effect=LookupError("left to MPI")):
        deepspeed.init_distributed(**arguments)
    return str(dist.get_backend())


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ({"dist_backend": "nccl", "auto_mpi_discovery": False}, {"LOCAL_RANK": "0"}),  # accelerate
        ({"dist_backend": "NCCL"}, {"WORLD_SIZE": '"1" '}),
    ],
)
def test_one_rank_needs_no_launcher(arguments, variables):
    assert in_fresh_process(backend_after, arguments, **variables) == "deepwheel"


@linux_only
def test_only_windows_replaces_a_launchers_backend():
    variables = {**ONE_RANK, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    on_linux = in_fresh_process(backend_after, {}, **variables)
    assert on_linux == ("gloo" if torch.__version__ >= "2.2" else "deepwheel")
    assert (
        in_fresh_process(backend_after, {"dist_backend": "nccl"}, True, **variables) == "deepwheel"
    )


@pytest.mark.parametrize("variables", [{"WORLD_SIZE": "2"}, {"PMI_SIZE": "2"}, {"RANK": "1"}])
def test_one_of_several_ranks_never_trains_alone(variables):
    with pytest.raises(RuntimeError, match=r"one of several ranks, but lacks .*MASTER_ADDR"):
        in_fresh_process(backend_after, {}, **variables)


def test_mpi_has_the_last_word():
    assert in_fresh_process(backend_after, {}, False, 1) == "deepwheel"
    with pytest.raises(LookupError, match="left to MPI"):
        in_fresh_process(backend_after, {}, False, 2)


def train_after_starting_gloo(folder):
    runs.join(folder)
    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        assert backend_after({}, is_windows=True) == "deepwheel"
    runs.follow_and_resume(folder, ["zero3"])


@linux_only
def test_on_windows_a_programs_own_gloo_never_gets_gpu_tensors(tmp_path):
    in_fresh_process(train_after_starting_gloo, tmp_path)


def train_with_trainer(folder):
    from _deepwheel.native import library
    from transformers import Trainer, TrainingArguments

    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
        "zero_optimization": dict(runs.ZERO2),
    }
    data = [{"input_ids": row, "labels": row} for row in torch.cat(runs.batches())]
    curves = []
    for deepspeed in (None, config):
        arguments = TrainingArguments(
            str(folder),
            deepspeed=deepspeed,
            learning_rate=3e-3,
            num_train_epochs=2,
            logging_steps=1,
            report_to=[],
            lr_scheduler_type="constant",
        )
        trainer = Trainer(runs.model(), arguments, train_dataset=data)
        trainer.train()
        curves.append([each["loss"] for each in trainer.state.log_history if "loss" in each])
        type(trainer.accelerator.state)._reset_state(True)
    assert dist.get_backend() == "deepwheel"
    assert library.info().optimizer_calls >= len(curves[1]) == 6
    assert curves[1] == pytest.approx(curves[0], abs=0.1)
    assert curves[1][-1] < curves[1][0] - 0.3


@pytest.mark.by_system
def test_trainer_with_plain_python(tmp_path):
    in_fresh_process(train_with_trainer, tmp_path)


def launch(script, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "träin it.py").write_text(script, encoding="utf-8")
    options = ("--num_gpus=2", f"--master_port={port}", "--no_local_rank")
    return [*LAUNCHER, *options, str(tmp_path / "träin it.py"), str(tmp_path)]


TRAIN = """
import json, os, pathlib, sys
import deepspeed
from tests.training import runs
deepspeed.init_distributed("deepwheel" if sys.platform == "linux" else "nccl")
rank = int(os.environ["RANK"])
data = [batch.chunk(2)[rank] for batch in runs.batches(2 * runs.BATCH)]
losses = [runs.train(runs.engine_for(name), data) for name in ("zero2", "zero3")]
pathlib.Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(losses))
"""


@pytest.mark.by_system
def test_the_launcher_trains_two_ranks(tmp_path):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    variables = {"PYTHONPATH": path, "LOCAL_SIZE": 2, "OMP_NUM_THREADS": 1}
    result = run(*launch(TRAIN, tmp_path), **variables, check=not lacks_gloo)
    if lacks_gloo:
        assert "Install torch 2.7.1" in result.stderr
        return
    losses = [json.loads((tmp_path / f"{rank}.json").read_bytes()) for rank in (0, 1)]
    expected = runs.reference_losses("zero2", runs.batches(2 * runs.BATCH))
    for means in torch.tensor(losses).mean(0):
        assert means.tolist() == pytest.approx(expected, abs=1e-3)


SLEEP = """
import os, pathlib, sys, time
pathlib.Path(sys.argv[1], f"{os.getpid()}.pid").touch()
time.sleep(300)
"""


@pytest.mark.by_system
def test_stopping_the_launcher_stops_its_ranks(tmp_path):
    """By Ctrl-C on Linux. On Windows it is killed, which leaves it less chance to act."""
    with subprocess.Popen(
        launch(SLEEP, tmp_path),
        env={**os.environ, "LOCAL_SIZE": "2"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=None
        if os.name == "nt"
        else lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:
        while len(files := [*tmp_path.glob("*.pid")]) < 2:
            assert launcher.poll() is None, launcher.stderr.read()
            time.sleep(0.2)
        ranks = [psutil.Process(int(each.stem)) for each in files]
        time.sleep(1)
        if os.name == "nt":
            launcher.kill()
        else:
            os.killpg(launcher.pid, signal.SIGINT)
            assert launcher.wait(60) == 130
        _, alive = psutil.wait_procs(ranks, timeout=30)
        for each in alive:
            each.kill()
        assert not alive


FAIL_ALONE = """
import deepspeed, sys, threading, time, torch
deepspeed.init_distributed("gloo")
if torch.distributed.get_rank() == 1:
    time.sleep(300)

def spin():
    while True:
        pass

threading.Thread(target=spin, daemon=True).start()
if torch.distributed.get_backend() == "gloo":
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
sys.exit(7)
"""


@linux_only
def test_a_failed_rank_waits_for_no_collective_and_no_busy_thread(tmp_path):
    start = time.monotonic()
    result = run(*launch(FAIL_ALONE, tmp_path), LOCAL_SIZE=2, check=False)
    assert result.returncode == 7, result.stderr
    assert time.monotonic() - start < 300
