"""Makes the dynamic loss scale follow its documented settings."""

from __future__ import annotations

from typing import Any

from ..patching import Function, wrap


def use_documented_defaults(module: Any) -> None:
    """Applies the defaults to an `fp16` section that has none of the scale's settings."""

    @wrap(module, "get_dynamic_loss_scale_args")
    def settings(original: Function, config: dict[str, Any]) -> Any:
        # Any one setting makes DeepSpeed fill in the others.
        default = {module.FP16_INITIAL_SCALE_POWER: module.FP16_INITIAL_SCALE_POWER_DEFAULT}
        return original({**config, "fp16": {**default, **config.get("fp16", {})}})


def follow_hysteresis(module: Any) -> None:
    """Without ZeRO, lowers the scale only once `hysteresis` overflows have happened."""

    @wrap(module.DeepSpeedEngine, "_configure_fp16_optimizer")
    def configure(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer = original(self, *args, **kwargs)
        settings = self.dynamic_loss_scale_args() or {}
        optimizer._hysteresis = settings.get("delayed_shift", 1)
        optimizer._hysteresis_is_consecutive = settings.get("consecutive_hysteresis", False)
        optimizer._overflows = 0
        return optimizer

    for wrapper in (module.FP16_Optimizer, module.FP16_UnfusedOptimizer):
        _count_overflows(wrapper)


def _count_overflows(wrapper: Any) -> None:
    @wrap(wrapper, "_update_scale")
    def update(original: Function, self: Any, overflowed: Any) -> None:
        holder = getattr(self, "loss_scale_config", self)
        before = holder.cur_scale
        original(self, overflowed)
        if not hasattr(self, "_hysteresis"):
            return
        if overflowed:
            self._overflows += 1
            if self._overflows < self._hysteresis:
                holder.cur_scale = before
        elif self._hysteresis_is_consecutive or holder.cur_scale > before:
            self._overflows = 0

    @wrap(wrapper, "state_dict")
    def save(original: Function, self: Any) -> Any:
        state = original(self)
        if hasattr(self, "_hysteresis"):  # Later releases keep the count under this key.
            state["cur_hysteresis"] = max(self._hysteresis - self._overflows, 1)
        return state

    @wrap(wrapper, "load_state_dict")
    def load(original: Function, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self, "_hysteresis"):
            self._overflows = self._hysteresis - state_dict.get("cur_hysteresis", self._hysteresis)
        return original(self, state_dict, *args, **kwargs)
