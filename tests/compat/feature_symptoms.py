"""Symptom checks of the fixes to optional features and tools."""

import importlib
import os
from unittest import mock

import torch

from ..features import export_runs, muon_runs, recompute_runs, zenflow_runs
from ..training.runs import join


def never_compiling(module):
    """Imports a module of DeepSpeed's, and fails if that asks torch to compile."""
    with mock.patch.object(torch, "compile") as compile_:
        imported = importlib.import_module(f"deepspeed.{module}")
    compile_.assert_not_called()
    return imported


def muon_eager(folder):
    muon = never_compiling("runtime.zero.muon.original_muon")
    update = muon.muon_update(torch.eye(3), torch.zeros(3, 3))
    torch.testing.assert_close(update.float(), muon_runs.orthogonal(torch.eye(3)), atol=0.1, rtol=0)


def helpers_eager(folder):
    layers = never_compiling("sequence.fpdt_layer")
    values = torch.linspace(-2, 2, 5)
    expected = torch.nn.functional.gelu(values, approximate="tanh")
    torch.testing.assert_close(layers.bias_gelu(values), expected)


def muon_step(folder):
    join(folder)
    muon_runs.follow_all(folder, ["offload"])


def muon_groups(folder):
    join(folder)
    muon_runs.follow_all(folder, ["stage 3"])


def zenflow(folder):
    join(folder)
    zenflow_runs.follow_all(folder, ["stage 2"])


def recompute(folder):
    recompute_runs.follow_all(folder, ["cpu"])


def no_home(folder):
    (folder / "file").touch()  # Not even root can make a folder below a file.
    os.environ.update(dict.fromkeys(("HOME", "USERPROFILE"), str(folder / "file" / "home")))
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        os.environ.pop(name, None)
    cache = importlib.import_module("deepspeed.ops.transformer.inference.triton.matmul_ext")

    def saved_and_loaded():
        cache.AutotuneCacheManager("test").put({"size": 3})
        return cache.AutotuneCacheManager("test").load()

    assert saved_and_loaded() is None
    with mock.patch("pathlib.Path.home", side_effect=RuntimeError):
        assert saved_and_loaded() is None
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    with mock.patch("os.open", side_effect=PermissionError):
        assert saved_and_loaded() is None
    assert saved_and_loaded() == {"size": 3}


def export_fp32(folder):
    join(folder)
    export_runs.follow_all(folder, ["plain", "stage 1"])


def export_ties(folder):
    join(folder)
    export_runs.follow_all(folder, ["stage 3"])


CHECKS = (
    *(muon_eager, helpers_eager, muon_step, muon_groups, zenflow, recompute, no_home),
    *(export_fp32, export_ties),
)
