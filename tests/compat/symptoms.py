"""Symptom checks: each passes only with its fix, and runs in a fresh process."""

import copy
import gc
import io
import logging
import sys
from contextlib import contextmanager, redirect_stdout
from functools import partial
from unittest import mock

import pytest
import torch

from ..disk import folders as swap_folders
from ..features import reflow_runs
from ..interrupts import runs as interrupted_runs
from ..update import symptoms as update_symptoms
from . import (
    checkpoint_symptoms,
    client_symptoms,
    config_symptoms,
    disk_symptoms,
    feature_symptoms,
    inference_symptoms,
    linear_symptoms,
    part_symptoms,
    release_symptoms,
    training_symptoms,
)

SUPPLIED = {"cpu_adagrad", "cpu_adam", "cpu_lion", "fused_adam", "fused_lamb", "fused_lion"}
SUPPLIED |= {
    "fp_quantizer",
    "quantizer",
    "transformer_inference",
    "async_io",
    "pin_memory",
    "utils",
}
SUPPLIED |= {"transformer", "stochastic_transformer", "random_ltd", "spatial_inference"}
SUPPLIED |= {"inference_core_ops", "ragged_ops", "reflow_cpu_adam", "reflow_cpu_lion"}
SUPPLIED |= {"evoformer_attn", "sparse_attn"}
OPTIMIZERS = {
    "cpu-adam": "adam.DeepSpeedCPUAdam",
    "cpu-adagrad": "adagrad.DeepSpeedCPUAdagrad",
    "cpu-lion": "lion.DeepSpeedCPULion",
    "fused-adam": "adam.FusedAdam",
    "fused-lion": "lion.FusedLion",
    "fused-lamb": "lamb.FusedLamb",
}


def optimizer_class(name):
    import deepspeed

    package, class_name = OPTIMIZERS[name].split(".")
    return getattr(getattr(deepspeed.ops, package), class_name)


def parameters(count=2, dtype=torch.float32):
    params = [torch.nn.Parameter(torch.ones(8, dtype=dtype)) for _ in range(count)]
    for param in params:
        param.grad = torch.full_like(param, 0.123)
    return params


@contextmanager
def starting_no_program():
    started = []
    events = ("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.fork")
    sys.addaudithook(lambda event, details: event in events and started.append(repr(details[:2])))
    yield
    assert not started


def succeeds(check):
    """Runs a check, and turns any exception into a failed assertion."""
    try:
        check()
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(repr(error)) from error


def supplied():
    """Returns those of our ops that this release knows."""
    from deepspeed.ops import op_builder

    in_some = {"pin_memory": "PinMemory", "fp_quantizer": "FPQuantizer", "utils": "Utils"}
    in_some.update(inference_core_ops="InferenceCore", ragged_ops="RaggedUtils")
    in_some.update(reflow_cpu_adam="ReflowCPUAdam", reflow_cpu_lion="ReflowCPULion")
    in_some.update(sparse_attn="SparseAttn")
    return SUPPLIED - {
        op for op, name in in_some.items() if not hasattr(op_builder, f"{name}Builder")
    }


def builders():
    from deepspeed.ops.op_builder import CPUAdamBuilder

    # Asked first, so that a stock builder fails here instead of compiling.
    compatible = sys.modules["deepspeed"].ops.__compatible_ops__
    assert not compatible.get("deepspeed_shm_comm")
    assert not compatible["deepspeed_ccl_comm"]
    assert CPUAdamBuilder().load().__name__.endswith("ops.cpu_adam")


def cpu_builders():
    from deepspeed.ops import op_builder

    assert op_builder.FusedLambBuilder.NAME == "fused_lamb"
    with pytest.raises(ValueError, match="'cutlass_ops'"):
        op_builder.InferenceCutlassBuilder().load()


def op_list():
    import deepspeed

    assert {name for name, yes in deepspeed.ops.__compatible_ops__.items() if yes} == supplied()


def installed_ops():
    from deepspeed import git_version_info as info

    assert {name for name, yes in info.installed_ops.items() if yes} == supplied()
    assert torch.__version__.startswith(info.torch_info["version"] + ".")


def report():
    from deepspeed import env_report

    with redirect_stdout(io.StringIO()) as output:
        env_report.main()
    rows = [line.split() for line in output.getvalue().splitlines()]
    assert {row[0] for row in rows if "[YES]" in row and "[OKAY]" in row} == supplied()
    assert "JIT" not in output.getvalue()
    assert env_report.nvcc_version() == "not needed"


def no_cpuinfo():
    with starting_no_program():
        optimizer_class("cpu-adam")(parameters())
        optimizer_class("cpu-lion")(parameters())
    import cpuinfo

    assert hasattr(cpuinfo, "get_cpu_info_json"), "Others must still get the real module."


def no_df():
    import deepspeed.ops.transformer.inference.triton  # noqa: F401

    with starting_no_program():
        from deepspeed.ops.transformer.inference.triton.matmul_ext import is_nfs_path

        assert not is_nfs_path("/proc/self")


def quiet_cpu():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = messages.append
    logging.getLogger("DeepSpeed").addHandler(handler)
    import deepspeed

    assert deepspeed.get_accelerator()._name == "cpu"
    assert not messages


def all_or_nothing(name):
    good, bad = parameters()
    bad.grad.data = torch.ones(3)
    optimizer = optimizer_class(name)([good, bad])
    with pytest.raises(ValueError, match="has 3 values"):
        optimizer.step()
    assert good.eq(1).all()
    assert not optimizer.state


def fused_adam_counts():
    optimizer = optimizer_class("fused-adam")(params := parameters())
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0].pop("deepwheel_steps", None)
    saved["state"][0]["step"] = 0  # as stock DeepSpeed leaves it
    optimizer.load_state_dict(saved)
    assert optimizer.state[params[0]]["step"] == 1


def fp32_state():
    for name in ("cpu-adam", "cpu-adagrad", "cpu-lion"):
        optimizer = optimizer_class(name)(params := parameters(1, torch.bfloat16))
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
        optimizer.load_state_dict(saved)
        torch.testing.assert_close(optimizer.state[params[0]], saved["state"][0], rtol=0, atol=0)


def safe_del():
    ignored = []
    sys.unraisablehook = lambda details: ignored.append(str(details.exc_value))
    for name in ("cpu-adam", "cpu-adagrad", "cpu-lion"):
        with pytest.raises(ValueError, match="empty"):
            optimizer_class(name)([])
    gc.collect()
    assert not ignored


def jit_script():
    vars(torch.jit).pop("script", None)
    try:
        from deepspeed.moe.sharded_moe import _top_idx
    except AttributeError as error:
        raise AssertionError(error) from error
    assert _top_idx(torch.tensor([1.0, 3.0]), 1) == 1
    assert not hasattr(torch.jit, "script")


def pascal_fp16():
    from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

    with mock.patch.object(torch.cuda, "is_available", return_value=True):
        for capability, expected in (((5, 2), False), ((6, 1), True), ((7, 0), True)):
            with mock.patch.object(torch.cuda, "get_device_capability", return_value=capability):
                assert CUDA_Accelerator.is_fp16_supported(None) == expected


def cpu_fp16():
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    with mock.patch.object(
        torch.ops.mkldnn, "_is_mkldnn_fp16_supported", return_value=False, create=True
    ):
        assert torch.float16 in CPU_Accelerator().supported_dtypes()


def training_layer():
    from ..layers.bert import make_layer

    succeeds(lambda: make_layer()(torch.ones(1, 5, 24)))  # no mask, and no multiple of 16


def sparse_classes():
    from deepspeed.ops.sparse_attention.matmul import MatMul
    from deepspeed.ops.sparse_attention.softmax import Softmax

    x, layout = torch.ones(1, 1, 16, 16), torch.ones(1, 1, 1)
    assert Softmax(layout, 16)(MatMul(layout, 16, "sdd")(x, x)).eq(1 / 16).all()


def sparse_layouts():
    from deepspeed.ops import sparse_attention as ops

    x = torch.linspace(-1, 1, 128 * 16).view(1, 1, 128, 16).half()
    configs = ops.DenseSparsityConfig(1), ops.LocalSlidingWindowSparsityConfig(1)
    assert not torch.equal(*(ops.SparseSelfAttention(each)(x, x, x) for each in configs))


CHECKS = {
    **{f"{name}-step": partial(all_or_nothing, name) for name in OPTIMIZERS},
    "compatible-ops": partial(succeeds, op_list),
    **{
        check.__name__.replace("_", "-"): check
        for check in (
            *(builders, cpu_builders, op_list, installed_ops, report),
            *(no_cpuinfo, no_df, quiet_cpu, fused_adam_counts, fp32_state, safe_del, jit_script),
            *(pascal_fp16, cpu_fp16, training_layer),
        )
    },
    **{
        check.__name__.replace("_", "-"): partial(succeeds, check)
        for check in (*linear_symptoms.CHECKS, sparse_classes, sparse_layouts)
    },
    **{
        check.__name__.replace("_", "-"): partial(
            succeeds, partial(disk_symptoms.in_a_folder, check)
        )
        for check in (
            *checkpoint_symptoms.CHECKS,
            *client_symptoms.CHECKS,
            *config_symptoms.CHECKS,
            *disk_symptoms.CHECKS,
            *feature_symptoms.CHECKS,
            *inference_symptoms.CHECKS,
            *interrupted_runs.CHECKS,
            *part_symptoms.CHECKS,
            *reflow_runs.CHECKS,
            *release_symptoms.CHECKS,
            *swap_folders.CHECKS,
            *training_symptoms.CHECKS,
            *update_symptoms.CHECKS,
        )
    },
}
