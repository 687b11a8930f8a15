"""Makes ZeRO-3's `offload_states()` and `reload_states()` keep each weight in its place."""

from __future__ import annotations

from typing import Any

from ...native.optimizers.moments import BLOCKS
from ..patching import Function, swapped, wrap


def _move_blocks(zero: Any, accelerator: Any) -> None:
    """Puts moments in 8 bits where the optimizer's state belongs. Stock knows only floats."""
    is_away = any(each.value == "optim_states" for each in zero.offloaded_states)
    for state in zero.optimizer.state.values():
        if BLOCKS in state and not zero.offload_optimizer:
            state[BLOCKS] = state[BLOCKS].to(
                "cpu" if is_away else accelerator.current_device_name()
            )


def keep_layout(module: Any) -> None:
    """Lays the weights out as the optimizer's buffer has them: by group, with no frozen ones."""

    def move(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        shares = [each.ds_tensor for group in self.fp16_groups for each in group]
        layout = module.get_mapping_to_flat_buffer(shares)
        with swapped(module, "get_mapping_to_flat_buffer", lambda _: layout):
            original(self, *args, **kwargs)
        _move_blocks(self, module.get_accelerator())

    wrap(module.DeepSpeedZeroOptimizer_Stage3, "offload_states")(move)
    wrap(module.DeepSpeedZeroOptimizer_Stage3, "reload_states")(move)
