"""Makes an optimizer resume exactly where its checkpoint left off."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from ..patching import Function, optimizer_class, wrap

StateDict = dict[str, Any]

# In each saved FusedAdam group: its parameters' step counts when deepwheel saved them. Stock
# DeepSpeed preserves the key, so the steps that it has counted since can be told apart.
OWN_COUNTS = "deepwheel_steps"


def _saved_states(saved: StateDict, optimizer: Any) -> Iterator[tuple[torch.Tensor, StateDict]]:
    for saved_group, group in zip(saved["param_groups"], optimizer.param_groups):
        for index, param in zip(saved_group["params"], group["params"]):
            yield param, saved["state"].get(index, {})


def keep_fp32_state(module: ModuleType) -> None:
    """Keeps optimizer moments in float32 when a state dict is loaded.

    torch casts loaded state to the parameter's dtype, which ruins a 16-bit parameter's moments.
    """

    @wrap(optimizer_class(module), "load_state_dict")
    def _(original: Function, self: Any, state_dict: StateDict) -> None:
        original(self, state_dict)
        if not self.fp32_optimizer_states:
            return
        for param, saved in _saved_states(state_dict, self):
            for key in saved.keys() & {"exp_avg", "exp_avg_sq"}:
                if param.dtype != torch.float32:
                    self.state[param][key] = saved[key].to(param.device, torch.float32, copy=True)


def share_out(added: list[int], increments_per_step: int) -> list[int]:
    """Returns the steps that each parameter took, from what stock FusedAdam added to its count.

    Stock counts a step on the last parameter that has a gradient, once for each dtype in the group.
    So a parameter also took the steps counted on those after it. Equal counts are already right:
    ZeRO-3 steps a group's parameters one at a time.
    """
    if len(set(added)) <= 1:
        return added
    total, taken = 0, []
    for count in reversed(added):
        total += count
        taken.append(-(-total // increments_per_step))
    return taken[::-1]


def _recover(group: dict[str, Any], states: list[StateDict]) -> None:
    own = group.pop(OWN_COUNTS, None)
    if "step" not in group:  # Saved before any step, or by an optimizer that counts properly.
        return
    if own is None or len(own) != len(states):
        own = [None] * len(states)
    first = int(group["step"])
    stepped = [(s, first if count is None else count) for s, count in zip(states, own) if s]
    added = [int(state.get("step", known)) - known for state, known in stepped]
    dtypes = {param.dtype for param, state in zip(group["params"], states) if state}
    for (state, known), count in zip(stepped, share_out(added, len(dtypes))):
        state["step"] = known + count


def recover_step_counts(module: ModuleType) -> None:
    """Recovers each parameter's step count when FusedAdam loads a stock checkpoint.

    Stock saves a group's step count on one parameter, and leaves 0 on the others.
    """
    optimizer = optimizer_class(module)

    @wrap(optimizer, "state_dict")
    def _save(original: Function, self: Any) -> StateDict:
        saved: StateDict = original(self)
        for group in saved["param_groups"]:
            states = (saved["state"].get(index, {}) for index in group["params"])
            group[OWN_COUNTS] = [int(each["step"]) if "step" in each else None for each in states]
        return saved

    @wrap(optimizer, "load_state_dict")
    def _load(original: Function, self: Any, state_dict: StateDict) -> None:
        original(self, state_dict)
        for group in self.param_groups:
            _recover(group, [self.state.get(param, {}) for param in group["params"]])
