"""Runs each op through DeepSpeed's own class, and compares it with float64 arithmetic."""

from __future__ import annotations

import importlib
import struct
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..native import library
from . import layer_trials

LR, EPS = 0.01, 1e-3
SIZE = 100_003  # enough for several threads, and not a multiple of any SIMD width


def _adam(param: Tensor, grad: Tensor) -> Tensor:
    """Returns the direction of Adam's first step, which is also that of Adagrad's."""
    return grad / (grad.abs() + EPS)


def _lion(param: Tensor, grad: Tensor) -> Tensor:
    return grad.sign()


def _lamb(param: Tensor, grad: Tensor) -> Tensor:
    mean, root = 0.1, 0.001**0.5  # what the default betas leave of the first gradient
    direction = mean * grad / (root * grad.abs() + EPS)
    step: Tensor = param.norm() / direction.norm() * root / mean * direction
    return step


# Each op's optimizer in deepspeed.ops, its settings, and the direction of its first step.
_TRIALS: dict[str, tuple[str, dict[str, Any], Callable[[Tensor, Tensor], Tensor]]] = {
    "cpu_adagrad": ("adagrad.DeepSpeedCPUAdagrad", {"eps": EPS}, _adam),
    "cpu_adam": ("adam.DeepSpeedCPUAdam", {"eps": EPS}, _adam),
    "cpu_lion": ("lion.DeepSpeedCPULion", {}, _lion),
    "fused_adam": ("adam.FusedAdam", {"eps": EPS}, _adam),
    "fused_lamb": ("lamb.FusedLamb", {"eps": EPS}, _lamb),
    "fused_lion": ("lion.FusedLion", {}, _lion),
}


def _try_optimizer(op: str, device: str) -> str:
    path, settings, direction = _TRIALS[op]
    module, name = path.split(".")
    make = getattr(importlib.import_module(f"deepspeed.ops.{module}"), name)

    start, grad = torch.randn(2, SIZE, generator=torch.Generator().manual_seed(0))
    param = torch.nn.Parameter(start.to(device, copy=True))
    param.grad = grad.to(device)
    calls = library.info().optimizer_calls
    make([param], lr=LR, **settings).step()
    if library.info().optimizer_calls == calls:
        raise RuntimeError(f"{name} did not call deepwheel's library")

    expected = start.double() - LR * direction(start.double(), grad.double())
    return _judge(name, param.detach(), expected)


def _load(op: str) -> Any:
    return getattr(importlib.import_module("deepspeed.ops.op_builder"), ops.SUPPLIED[op])().load()


def _try_reflow(op: str, device: str) -> str:
    """Checks both halves of a step: the 16-bit weights, and then the master weights."""
    module, rule = _load(op), op.removeprefix("reflow_cpu_")
    start, grad = torch.randn(2, SIZE, generator=torch.Generator().manual_seed(0))
    grad, master, weights = grad.bfloat16(), start.clone(), torch.zeros(SIZE, dtype=torch.bfloat16)
    own, moments, direction = ((EPS, 0, True), 2, _adam) if rule == "adam" else ((0,), 1, _lion)
    arguments = (-1, 1, LR, 0.9, 0.999, *own, master, grad, *torch.zeros(moments, SIZE))
    calls = library.info().optimizer_calls
    getattr(module, f"reflow_create_{rule}")(-1)  # DeepSpeed's ids start at 0.
    getattr(module, f"reflow_{rule}_update_params_halfgrad")(*arguments, weights, 1.0)
    getattr(module, f"reflow_{rule}_update_state_halfgrad")(*arguments, 1.0)
    if library.info().optimizer_calls == calls:
        raise RuntimeError(f"{op} did not call deepwheel's library")
    if not torch.equal(weights, master.bfloat16()):
        raise ArithmeticError("the two halves of a step disagree")
    return _judge("a step", master, start.double() - LR * direction(start.double(), grad.double()))


def _try_layer_op(op: str, device: str) -> str:
    calls = library.info().inference_calls
    outcome = layer_trials.TRIALS[op](_load(op), device)
    if library.info().inference_calls == calls and op not in layer_trials.ONLY_MOVE_VALUES:
        raise RuntimeError(f"{op} did not call deepwheel's library")
    return _judge(*outcome)


def _try_quantizer(op: str, device: str) -> str:
    """Checks a quantization round trip, on values that the format holds exactly."""
    module = _load(op)
    row = [480, -15, 0.25, 1, -7, 96, 3.5, -208] if op == "fp_quantizer" else [-128, 127, 0, 5] * 2
    values = (torch.tensor(row) / 8).repeat(999, 5).to(device)
    calls = library.info().quantizer_calls
    if op == "fp_quantizer":
        packed = values.new_empty((999, 44), dtype=torch.uint8)
        module.quantize(packed, values, 40, False, 8, 3)
        module.dequantize(result := torch.empty_like(values), packed, 40, 3, 4)
    else:
        settings = 999, 8, module.Symmetric
        result = module.dequantize_fp32(*module.quantize(values, *settings), *settings)
    if library.info().quantizer_calls == calls:
        raise RuntimeError(f"{op} did not call deepwheel's library")
    return _judge("a round trip", result, values.cpu().double())


def _try_files(op: str, device: str) -> str:
    handle = _load(op).aio_handle()
    values = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
    copy, calls = torch.zeros(SIZE, device=device), library.info().file_transfers
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial")
        handle.sync_pwrite(values.to(device), path, 3)
        handle.sync_pread(copy, path, 3)
        is_stored = path.read_bytes() == bytes(3) + struct.pack(f"{SIZE}f", *values.tolist())
    if library.info().file_transfers == calls:
        raise RuntimeError(f"{op} did not call deepwheel's library")
    if not (is_stored and torch.equal(copy.cpu(), values)):
        raise ArithmeticError(f"a file in {folder} did not keep its bytes")
    return "a write and a read are exact"


def _try_locking(op: str, device: str) -> str:
    """Checks pinned memory. It loads the op by name: older releases have no builder for it."""
    values, handle = torch.arange(1000.0).to(device), ops.load(op).pin_handle()
    with warnings.catch_warnings(record=True) as refusals:
        warnings.simplefilter("always")
        tensor = handle.new_cpu_locked_tensor(1000, values).copy_(values)
    if not (handle.is_pinned(tensor) and torch.equal(tensor.to(device), values)):
        raise ArithmeticError("a locked tensor did not keep its values")
    return str(refusals[0].message) if refusals else "a locked tensor keeps its values"


def _try_cast(op: str, device: str) -> str:
    found = _load(op).cast_to_byte_tensor(torch.tensor([1.5, -2.0], device=device))
    if bytes(found.tolist()) != struct.pack("2f", 1.5, -2):
        raise ArithmeticError("cast_to_byte_tensor gave other bytes")
    return "cast_to_byte_tensor is exact"


def _judge(name: str, actual: Tensor, expected: Tensor) -> str:
    error = float((actual.cpu().double() - expected).abs().max())
    if not error < 1e-5:
        raise ArithmeticError(f"{name} is wrong by {error:.2g}")
    return f"{name} is within {error:.0e} of float64"


def _try_op(op: str, device: str) -> str:
    others = {
        "async_io": _try_files,
        "fp_quantizer": _try_quantizer,
        "pin_memory": _try_locking,
        "quantizer": _try_quantizer,
        **dict.fromkeys(("reflow_cpu_adam", "reflow_cpu_lion"), _try_reflow),
        **dict.fromkeys(layer_trials.TRIALS, _try_layer_op),
        "utils": _try_cast,
    }
    return others.get(op, _try_optimizer)(op, device)


def trials() -> dict[str, Callable[[], str]]:
    """Returns a named check for each of our ops that this DeepSpeed release knows.

    Each op is checked on the CPU and, unless its name has cpu_, on every NVIDIA GPU.
    """
    builders = importlib.import_module("deepspeed.ops.op_builder")
    known = [op for op, builder in ops.SUPPLIED.items() if hasattr(builders, builder)]
    found: dict[str, Callable[[], str]] = {op: partial(_try_op, op, "cpu") for op in known}
    has_gpu = torch.cuda.is_available() and torch.version.hip is None
    for device in (f"cuda:{index}" for index in range(torch.cuda.device_count() * has_gpu)):
        able = (op for op in known if "cpu_" not in op)
        found.update({f"{op} {device}": partial(_try_op, op, device) for op in able})
    return found
