"""Tests the check that a release's source fits our ops and fixes."""

import functools
import importlib
from pathlib import Path

import pytest

import deepwheel.runtime
from deepwheel.release import contract
from deepwheel.release.runtime import get_runtime
from deepwheel.release.sdist import get_sdist
from deepwheel.runtime import ops
from tools import wheels

from ..support.installs import NEWEST


def breaches_after(*edits):
    files = dict(get_sdist(NEWEST, wheels.sdist()).files)
    for name, old, new in edits:
        assert old in files[name]
        files[name] = files[name].replace(old, new)
    return contract.breaches(NEWEST, files, get_runtime(None).files)


def test_a_new_function_counts_once_deepspeed_calls_it():
    export = ("deepspeed/ops/csrc/lion/cpu_lion.cpp", b'"destroy_lion"', b'"tame_lion"')
    call = ("deepspeed/ops/lion/cpu_lion.py", b".destroy_lion", b".tame_lion")
    assert breaches_after(export) == []
    assert breaches_after(export, call) == ["Our op cpu_lion lacks tame_lion."]


def test_each_missing_target_is_named():
    assert breaches_after(
        ("deepspeed/ops/op_builder/builder.py", b"def jit_load(", b"def compile("),
        ("deepspeed/ops/adam/fused_adam.py", b"adam_w_mode", b"decoupled"),
    ) == [
        "The fix builders does not find OpBuilder.jit_load.",
        "The fix fused-adam-step does not find adam_w_mode.",
    ]


def test_a_module_that_has_moved():
    files = get_sdist(NEWEST, wheels.sdist()).files
    del files["deepspeed/comm/torch.py"]
    assert contract.breaches(NEWEST, files, get_runtime(None).files) == [
        "The fix backend does not find deepspeed.comm.torch.",
        "The fix clean-exit does not find deepspeed.comm.torch.",
    ]


@functools.cache
def source_of(version):
    return contract.Source(get_sdist(version, wheels.sdist(version)).files)


# DeepSpeed's Python calls nothing that sparse_attn's C++ exports.
@pytest.mark.parametrize("op", sorted(ops.SUPPLIED.keys() - {"sparse_attn"}))
def test_what_it_finds_is_really_there(op):
    module = importlib.import_module(f"_deepwheel.ops.{op}")
    owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
    source = Path(deepwheel.runtime.__file__).with_name("ops") / f"{op}.py"
    version = "0.20.3" if op == "utils" else NEWEST  # Later ones never call it.
    calls = source_of(version).calls(op)
    assert (supplied := calls & contract.functions_of(source.read_bytes()))
    assert [name for name in supplied if not any(hasattr(each, name) for each in owners)] == []
