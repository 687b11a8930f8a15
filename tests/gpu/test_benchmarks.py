"""The GPU branches of the benchmarks run, at tiny sizes. The rehearsal takes their CPU branches."""

import contextlib
import importlib
import io
import re
import sys

import pytest
import torch

from bench import verdicts

from ..support.processes import in_fresh_process

pytestmark = [pytest.mark.cuda, pytest.mark.needs_simulation]

# By module: its sizes, and how many speed-ups it prints.
TINY = {
    "gpu_inference": (
        {"PROMPT": 3, "COUNT": 3, "JUDGED": "tiny", "LARGE": "tiny", "LARGE_COUNT": 3},
        2,
    ),
    "gpu_optimizers": ({"SHRINK": 1 << 14, "REPEATS": 1}, 3),
    "gpu_quantizers": ({"SHAPE": (8, 512), "REPEATS": 1}, 7),
    "layers": ({"BATCH": 1, "LENGTH": 4, "WIDTH": 16, "HEADS": 2}, 3 * 2),
}


@pytest.mark.parametrize("name", TINY)
def test_a_benchmark_reaches_its_verdict(name, monkeypatch, capsys):
    module, (sizes, count) = importlib.import_module(f"bench.{name}"), TINY[name]
    for constant, value in sizes.items():
        monkeypatch.setattr(module, constant, value)
    race = module.race
    monkeypatch.setattr(module, "race", lambda contenders, *_: race(contenders, 1))
    monkeypatch.setattr(sys, "argv", [name])
    if name == "layers":
        timed = module.race_kernels
        monkeypatch.setattr(module, "race_kernels", lambda contenders, _: timed(contenders, 1))
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: None)
        for fixed_size in ("fused-fp32", "fused-bf16"):
            monkeypatch.delitem(module.BENCHMARKS, fixed_size)
    status, printed = module.main(), capsys.readouterr().out
    assert status in (0, verdicts.MISSED_STATUS), printed
    assert "Simulated GPU" in printed
    assert len(re.findall(r"\d\.\d\dx", printed)) == count, printed


def _time_offload():
    from bench import gpu_offload

    gpu_offload.SHAPE, gpu_offload.BATCH, gpu_offload.ROUNDS = (64, 1, 64), (1, 4), 1
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        gpu_offload.measure()
    return printed.getvalue()


def test_the_benchmark_of_offload_reaches_its_verdict():
    printed = in_fresh_process(_time_offload, DS_ACCELERATOR="cuda")
    assert len(re.findall(r"\d\.\d\dx the time", printed)) == 2, printed
