"""Symptom checks for the fixes to old releases and to the way that a run starts."""

import os
import sys
from argparse import Namespace
from functools import partial
from unittest import mock

import pytest
import torch

from ..disk import runs
from ..support.processes import run

CONFIG = '{\r\n  "train_batch_size": 2,\r\n  "tensorboard": {"output_path": "D:/Zoë/語"}\r\n}\r\n'


def cpu():
    import deepspeed

    return deepspeed.get_accelerator()


def find_cpu(folder):
    del os.environ["DS_ACCELERATOR"]
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert cpu()._name == "cpu"


def no_oneccl(folder):
    assert cpu().communication_backend_name() == "gloo"
    assert "oneccl_bindings_for_pytorch" not in sys.modules


def no_numactl(folder):
    with mock.patch.dict(os.environ, PATH=""):
        assert cpu().device_count() == 1


def step(folder, optimizer=False, parameters=False, **more):
    engine = runs.engine_for(runs.settings(folder, optimizer, parameters, **more), 0)
    losses = runs.train(engine, runs.batches()[:2], uses_disk=False)
    assert losses == pytest.approx(runs.reference_losses()[:2], abs=0.05)
    return engine


def cpu_stream(folder):
    step(folder)


def cpu_gradients(folder):
    engine = runs.engine_for(runs.settings(folder, False, False, zero={"stage": 0}), 0)
    runs.train(engine, runs.batches()[:1], uses_disk=False)


def swap_gradients(folder):
    step(folder, optimizer={})


def swap_names(folder):
    step(folder, optimizer={}, parameters={})


def no_statvfs(folder):
    from deepspeed import env_report

    del os.statvfs
    assert env_report.get_shm_size() == ("UNKNOWN", None)


def triton_cache(folder):
    with mock.patch.object(os, "rename", side_effect=FileExistsError):  # as on Windows
        from deepspeed.ops.transformer.inference.triton.matmul_ext import AutotuneCacheManager

        (cache := AutotuneCacheManager("key")).put({"size": 1})
    assert cache.load() == {"size": 1}


def elastic_names(folder):
    from deepspeed.elasticity import elastic_agent
    from torch.distributed.elastic.agent.server import api

    with elastic_agent._get_socket_with_port() as listening:
        assert listening.getsockname()[1] > 0
    assert not hasattr(api, "log")


def numpy_bufsize(folder):
    import numpy
    from deepspeed.autotuning import scheduler

    assert (scheduler.BUFSIZE, hasattr(numpy, "BUFSIZE")) == (8192, False)


def zenflow_import(folder):
    del sys.modules["torch.optim.optimizer"]._disable_dynamo_if_unsupported
    cpu()


def hide_from_deepspeed(module, name):
    """Removes a name as an old torch lacks it, but keeps it for today's torch, which uses it."""
    value, usual = vars(module).pop(name), vars(module).get("__getattr__")

    def find(wanted):
        if wanted == name and sys._getframe(1).f_globals["__name__"].startswith("torch"):
            return value
        if usual:
            return usual(wanted)
        raise AttributeError(wanted)

    module.__getattr__ = find


def custom_ops(folder):
    hide_from_deepspeed(torch.library, "custom_op")
    from deepspeed.runtime import engine

    with pytest.raises(RuntimeError, match="Upgrade torch"):
        engine.init_autosp(None)


def autocast_dtype(folder):
    hide_from_deepspeed(torch, "get_autocast_dtype")
    step(folder)


def amp_decorators(folder):
    torch.cuda.amp.custom_fwd = partial(torch.amp.custom_fwd, device_type="cuda")  # as in torch 2.1
    hide_from_deepspeed(torch.amp, "custom_fwd")
    step(folder)


def logger_compiling(folder):
    hide_from_deepspeed(torch.compiler, "is_compiling")
    with mock.patch.object(torch._dynamo, "is_compiling", return_value=False):  # as in torch 2.1
        from deepspeed.utils import logger

        logger.warning("A message passes through the logger's filter.")


def router_annotations(folder):
    from deepspeed.moe.ep_router import TokenChoiceTopKRouter

    assert TokenChoiceTopKRouter.__init__.__annotations__["num_expert_groups"] == "int | None"


def torch_helpers(folder):
    del torch.autograd.graph._get_grad_fn_or_grad_acc
    weight = next(step(folder).parameters())
    with torch.no_grad():
        assert torch.autograd.graph._get_grad_fn_or_grad_acc(weight).variable is weight


def no_launcher(folder):
    import deepspeed

    sys.modules["mpi4py"] = None
    deepspeed.init_distributed()
    assert os.environ["LOCAL_RANK"] == "0"


def backend(folder):
    import deepspeed

    with mock.patch.object(torch.distributed, "is_nccl_available", return_value=False):
        deepspeed.init_distributed("nccl")
    assert torch.distributed.get_backend() == "deepwheel"


LATE_THREAD = """
import atexit, pathlib, sys, threading, time
sys.modules["transformers"] = None
import deepspeed, torch

folder, in_gloo, ending = pathlib.Path(sys.argv[1]), threading.Event(), threading.Event()
torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=0, world_size=1)
group = torch.distributed.group.WORLD
deepspeed.init_distributed("gloo")

def linger(future):
    if threading.current_thread() is not threading.main_thread():
        in_gloo.set()
        while not ending.is_set():
            pass
        end = time.monotonic() + 0.5
        while time.monotonic() < end:
            pass
        print("finished")

while not in_gloo.wait(0.2):
    group.allreduce([torch.ones(1 << 20)]).get_future().add_done_callback(linger)
atexit.register(ending.set)
"""


def clean_exit(folder):
    """A callback keeps gloo's thread in need of the GIL for half a second after the last line."""
    result = run(sys.executable, "-c", LATE_THREAD, folder, PYTHONPATH=sys.path[0])
    assert "finished" in result.stdout


def stop_ranks(folder):
    """tests/distributed has the part that only Windows needs."""
    from deepspeed.launcher import runner

    with (
        mock.patch.object(runner, "parse_args", side_effect=KeyboardInterrupt),
        pytest.raises((SystemExit, KeyboardInterrupt)) as ending,
    ):
        runner.main()
    assert getattr(ending.value, "code", None) == 130


def utf8_files(folder):
    import deepspeed
    from deepspeed.launcher.runner import fetch_hostfile

    file = folder / "cönfig 1.json"
    for encoding in ("utf-8", "utf-8-sig"):
        file.write_bytes(CONFIG.encode(encoding))
        assert deepspeed.DeepSpeedConfig(str(file))._param_dict["tensorboard"] == {
            "output_path": "D:/Zoë/語"
        }
        file.write_bytes('{\r\n"max_out_tokens": 77}'.encode(encoding))
        with mock.patch.object(
            deepspeed, "InferenceEngine", lambda model, config: Namespace(c=config)
        ):
            assert deepspeed.init_inference(None, config=str(file)).c.max_out_tokens == 77
        file.write_bytes("# é\r\nlocalhost slots=2\r\n".encode(encoding))
        assert fetch_hostfile(str(file)) == {"localhost": 2}
    for encoding in ("utf-16", "cp1252"):
        file.write_bytes(CONFIG.encode(encoding, "replace"))
        with pytest.raises(ValueError, match="Save it as UTF-8"):
            deepspeed.DeepSpeedConfig(str(file))


CHECKS = (
    *(find_cpu, no_oneccl, no_numactl, cpu_stream, cpu_gradients, swap_gradients, swap_names),
    *(
        no_statvfs,
        triton_cache,
        elastic_names,
        numpy_bufsize,
        zenflow_import,
        custom_ops,
        autocast_dtype,
        amp_decorators,
        logger_compiling,
        router_annotations,
        torch_helpers,
    ),
    *(no_launcher, backend, clean_exit, stop_ranks, utf8_files),
)
