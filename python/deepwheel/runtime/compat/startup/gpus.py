"""Lifts limits that DeepSpeed puts on GPUs for the sake of its own kernels."""

from __future__ import annotations

from types import ModuleType

import torch

from ..patching import Function, wrap


def allow_pascal_fp16(module: ModuleType) -> None:
    """Allows float16 on compute capability 6.x.

    DeepSpeed refuses it there, but our kernels compute in float32.
    """

    @wrap(module.CUDA_Accelerator, "is_fp16_supported")
    def _(original: Function, accelerator: object) -> bool:
        return bool(original(accelerator)) or torch.cuda.get_device_capability()[0] == 6
