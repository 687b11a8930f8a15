"""Keeps RoPE's frequencies in float32 when the engine converts a model to 16 bits."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import nn

from ..patching import Function, wrap


def keep_in_float32(module: ModuleType) -> None:
    @wrap(module.DeepSpeedEngine, "_configure_distributed_model")
    def _(original: Function, engine: Any, model: nn.Module) -> None:
        from ...inference.precision import keeping_precision

        with keeping_precision(model):
            original(engine, model)
