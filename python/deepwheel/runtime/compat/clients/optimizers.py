"""Keeps the user's optimizer and schedule when accelerate offloads the optimizer."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from ..patching import Function, wrap
from .imports import when_imported

_CONVERT = "map_pytorch_optim_to_deepspeed"
# Their optimizers may not run on the CPU, where the offloaded weights are.
_GPU_PACKAGES = ("apex", "bitsandbytes", "torchao", "transformer_engine")


def _has_cpu_twin(optimizer: Any) -> bool:
    """Whether the DeepSpeedCPUAdam that accelerate would make computes the same steps."""
    lacking = {
        torch.optim.Adam: ("amsgrad", "decoupled_weight_decay"),
        torch.optim.AdamW: ("amsgrad",),
    }.get(type(optimizer))
    return lacking is not None and not any(
        group.get(name) for group in optimizer.param_groups for name in lacking
    )


def _patch(accelerate: Any) -> None:
    if not hasattr(accelerate, _CONVERT):
        return

    @wrap(accelerate, _CONVERT)
    def _(original: Function, optimizer: Any) -> Any:
        if not (_has_cpu_twin(optimizer) or type(optimizer).__module__.startswith(_GPU_PACKAGES)):
            # DeepSpeed takes other optimizers only with this, which a user may have set to refuse.
            config = accelerate.AcceleratorState().deepspeed_plugin.deepspeed_config
            config.setdefault("zero_force_ds_cpu_optimizer", False)
            return optimizer
        twin = original(optimizer)

        def share_groups(loaded: Any) -> None:
            optimizer.param_groups = loaded.param_groups

        # The scheduler sets the rate in the first optimizer's groups, and loading makes new ones.
        twin.register_load_state_dict_post_hook(share_groups)
        return twin


def keep_optimizer(module: ModuleType) -> None:
    """Lets accelerate replace an offloaded optimizer only by one that does the same.

    It turns any that it does not know into DeepSpeedCPUAdam with L2 decay: SGD, Adafactor, and even
    a DeepSpeedCPUAdam in AdamW mode.
    """
    when_imported("accelerate.accelerator", _patch)
