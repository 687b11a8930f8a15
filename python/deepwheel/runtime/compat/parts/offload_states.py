"""Makes ZeRO-3's `offload_states()` and `reload_states()` keep each weight in its place."""

from __future__ import annotations

from typing import Any

from ..patching import Function, swapped, wrap


def keep_layout(module: Any) -> None:
    """Lays the weights out as the optimizer's buffer has them: by group, with no frozen ones."""

    def move(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        shares = [each.ds_tensor for group in self.fp16_groups for each in group]
        layout = module.get_mapping_to_flat_buffer(shares)
        with swapped(module, "get_mapping_to_flat_buffer", lambda _: layout):
            return original(self, *args, **kwargs)

    wrap(module.DeepSpeedZeroOptimizer_Stage3, "offload_states")(move)
    wrap(module.DeepSpeedZeroOptimizer_Stage3, "reload_states")(move)
