"""The fixes to deepspeed.linear and FP_Quantize."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

from ... import ops

OP = "fp_quantizer"


def where_ours(fix: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
    """Decorates a fix so that it applies only where our fp_quantizer op is in use.

    Gaudi has its own op, with another format, and a build may have left ours out.
    """

    @functools.wraps(fix)
    def apply(module: ModuleType) -> None:
        from deepspeed.accelerator import get_accelerator

        if OP in ops.SUPPLIED and get_accelerator().device_name() != "hpu":
            fix(module)

    return apply


# DeepSpeed imports the modules in here as it loads, so it must start first. Unpickling a model's
# experts would begin with one of them.
importlib.import_module("deepspeed")
