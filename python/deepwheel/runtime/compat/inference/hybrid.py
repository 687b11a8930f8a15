"""Makes the hybrid engine generate with our layers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ... import ops
from ..patching import Function, overridden, wrap
from .engine import OP

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@contextmanager
def _without_zeros_hooks(model: nn.Module) -> Iterator[None]:
    """Sets aside DeepSpeed's hooks, with which ZeRO-3 gathers each module's weights."""

    def is_zeros(hook: object) -> bool:
        return str(getattr(hook, "__module__", "")).startswith("deepspeed.")

    with ExitStack() as stack:
        for module in model.modules():
            others = {
                name: OrderedDict(
                    each for each in vars(module)[name].items() if not is_zeros(each[1])
                )
                for name in _HOOKS
            }
            stack.enter_context(overridden(module, **others))
        yield


def _with_our_layers(engine: Any, generate: Function) -> Function:
    from ...inference.models import injected_for_now

    def injected(*args: Any, **kwargs: Any) -> Any:
        if engine.Z3_enabled and not engine.gather_all_layers:  # No layer's weights are at hand.
            return generate(*args, **kwargs)
        with ExitStack() as stack:
            if engine.Z3_enabled:  # The engine has gathered every weight.
                stack.enter_context(_without_zeros_hooks(engine.module))
            stack.enter_context(injected_for_now(engine.module))
            stack.enter_context(torch.no_grad())
            return generate(*args, **kwargs)

    return injected


def generate_with_our_layers(module: ModuleType) -> None:
    if OP not in ops.SUPPLIED:
        return

    @wrap(module.DeepSpeedHybridEngine, "populate_all_inference_policies")
    def _(original: Function, engine: Any) -> None:
        engine.inference_policies = {}

    @wrap(module.DeepSpeedHybridEngine, "create_inference_module")
    def _(original: Function, engine: Any) -> None:
        if engine._config.hybrid_engine.inference_tp_size != 1:
            raise ValueError(
                "hybrid_engine.inference_tp_size must be 1: each rank generates with whole layers. "
                "To save memory under ZeRO-3, set hybrid_engine.pin_parameters to false."
            )
        original(engine)
        if hasattr(engine.module, "generate"):
            engine._generate = _with_our_layers(engine, engine.module.generate)
            engine.module.generate = engine.generate
