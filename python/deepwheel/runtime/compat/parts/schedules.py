"""Makes DeepSpeed's learning-rate schedules give the rates that their docs describe."""

from __future__ import annotations

import inspect
import math
from typing import Any

from ..patching import Function, wrap


def _set_rates(schedule: Any, rates: list[Any]) -> None:
    for group, rate in zip(schedule.optimizer.param_groups, rates):
        group["lr"] = rate
    schedule._last_lr = list(rates)


def start_low(module: Any) -> None:
    """Starts every parameter group at the foot of the warm-up."""

    @wrap(module.WarmupLR, "__init__")
    def warmup(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.last_batch_iteration == -1 and not hasattr(self, "_last_lr"):
            _set_rates(self, self.min_lrs)

    if not hasattr(module, "WarmupCosineLR"):
        return

    @wrap(module.WarmupCosineLR, "__init__")
    def cosine(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.last_batch_iteration == -1:
            _set_rates(self, [0 * rate for rate in self.org_lrs])


def keep_group_rates(module: Any) -> None:
    """With no `warmup_max_lr`, warms each group up to its own rate."""
    signature = inspect.signature(module.WarmupLR.__init__)

    @wrap(module.WarmupLR, "__init__")
    def construct(original: Function, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("warmup_max_lr") is None:
            groups = module.get_torch_optimizer(call.arguments["optimizer"]).param_groups
            call.arguments["warmup_max_lr"] = [group["lr"] for group in groups]
        original(*call.args, **call.kwargs)


def end_cosine(module: Any) -> None:
    """Keeps the rate at its minimum once the cosine has reached it."""

    @wrap(module.WarmupCosineLR, "get_lr_ratio")
    def ratio(original: Function, self: Any) -> Any:
        if self.last_batch_iteration >= max(self.warmup_num_steps, self.total_num_steps - 1):
            return self.cos_min_ratio
        return original(self)


def _by_group(optimizer: Any, name: str, value: Any) -> list[Any]:
    count = len(optimizer.param_groups)
    if not isinstance(value, (list, tuple)):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"OneCycle's {name} has {len(value)} values, but the optimizer has {count} parameter "
            "groups. Give one value, or one for each group."
        )
    return list(value)


def complete_one_cycle(module: Any) -> None:
    """Gives `OneCycle` its stairs, and bounds for each parameter group."""

    @wrap(module.OneCycle, "_initialize_lr")
    def rates(
        original: Function, self: Any, optimizer: Any, low: Any, high: Any, *rest: Any
    ) -> None:
        lows = _by_group(optimizer, "cycle_min_lr", low)
        highs = _by_group(optimizer, "cycle_max_lr", high)
        original(self, optimizer, lows[0], highs[0], *rest)
        self.min_lrs, self.max_lrs = lows, highs
        if rest[-1] == -1 and isinstance(low, (list, tuple)):
            _set_rates(self, lows)

    @wrap(module.OneCycle, "_initialize_momentum")
    def momenta(
        original: Function, self: Any, optimizer: Any, low: Any, high: Any, *rest: Any
    ) -> None:
        lows = _by_group(optimizer, "cycle_min_mom", low)
        highs = _by_group(optimizer, "cycle_max_mom", high)
        original(self, optimizer, lows[0], highs[0], *rest)
        if not self.cycle_momentum:
            return
        second = self.min_moms[0][1]
        self.min_moms = [(each, second) for each in lows]
        self.max_moms = [(each, second) for each in highs]
        if rest[-1] == -1:
            for group, betas in zip(optimizer.param_groups, self.min_moms):
                group["betas"] = betas

    @wrap(module.OneCycle, "_get_scale_factor")
    def height(original: Function, self: Any) -> Any:
        if hasattr(self, "first_step_size"):  # This release has stairs of its own.
            return original(self)
        rising = (self.last_batch_iteration + 1) % self.total_size / self.total_size
        stairs = self.first_stair_count if rising <= self.step_ratio else self.second_stair_count
        # Rounding can leave the slope just under the edge of a stair.
        return math.floor(original(self) * stairs + 1e-9) / stairs if stairs > 0 else original(self)


def unwrap_for_torch(module: Any) -> None:
    """Hands a scheduler that the config names the torch optimizer, not DeepSpeed's wrapper."""

    @wrap(module.DeepSpeedEngine, "_scheduler_from_config")
    def build(original: Function, self: Any, optimizer: Any) -> Any:
        name = self.scheduler_name()
        if name is not None and not hasattr(module.lr_schedules, name):
            optimizer = module.lr_schedules.get_torch_optimizer(optimizer)
        return original(self, optimizer)
