"""Makes the weights that ZeRO-3 keeps on the GPU, under an offload ratio, train like the rest."""

from __future__ import annotations

from typing import Any

from ..patching import Function, wrap


def share_settings_and_state(module: Any) -> None:
    """Steps those weights with the host optimizer's settings, and keeps their state in it."""
    kind = module.DeepSpeedZeroOptimizer_Stage3

    @wrap(kind, "__init__")
    def create(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        from deepspeed.ops.adam import FusedAdam

        original(zero, *args, **kwargs)
        if hasattr(zero, "backup_optimizer"):
            # Unlike torch's AdamW, it has the same settings and state as DeepSpeedCPUAdam.
            mode = zero.optimizer.adam_w_mode
            zero.backup_optimizer = FusedAdam([{"params": []}], adam_w_mode=mode)

    @wrap(kind, "_optimizer_step")
    def step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if backup := getattr(zero, "backup_optimizer", None):
            # Each time, since loading a checkpoint replaces both.
            backup.state = zero.optimizer.state
            backup.param_groups = [{**each, "params": []} for each in zero.optimizer.param_groups]
        return original(zero, *args, **kwargs)
