"""Speeds up the nn.Linear layers that remain in a converted model: its head and its adapters."""

from __future__ import annotations

import functools
from typing import Any

from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ...native.matmul import working_dtype
from ...quantized import widened


def _forward(layer: Any, input: Tensor) -> Tensor:
    return widened.linear(input, layer.weight, layer.bias)


def connect(model: nn.Module) -> None:
    if get_accelerator().device_name() != "cpu":  # The model is about to move.
        return
    for each in model.modules():
        is_plain = type(each) is nn.modules.Linear and "forward" not in vars(each)
        if is_plain and working_dtype(each.weight) != each.weight.dtype:  # type: ignore[arg-type]
            each.forward = functools.partial(_forward, each)


def disconnect(model: nn.Module) -> None:
    for each in model.modules():
        if getattr(vars(each).get("forward"), "func", None) is _forward:
            del each.forward
