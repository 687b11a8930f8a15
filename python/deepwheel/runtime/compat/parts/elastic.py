"""Resumes ZeRO-1 and 2 from the checkpoints that `elastic_checkpoint` writes."""

from __future__ import annotations

from typing import Any

import torch

from ..patching import Function, wrap

_STATE, _STEP, _GROUPS = "base_optimizer_state", "base_optimizer_state_step", "deepwheel_groups"


def _has_padding(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 1


def _settings_of(zero: Any) -> list[dict[str, Any]]:
    return [{**group, "params": [index]} for index, group in enumerate(zero.optimizer.param_groups)]


def _as_torch_saves_it(zero: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns the optimizer's state dict for one rank's file, with the padding back in."""
    state: dict[int, dict[str, Any]] = {}
    for index, lean in enumerate(saved[_STATE]):
        state[index] = dict(lean)
        for key, value in lean.items():
            if _has_padding(value):
                room = zero.single_partition_of_fp32_groups[index].numel() - value.numel()
                padding = min(saved["group_paddings"][index], room)
                state[index][key] = torch.nn.functional.pad(value, (0, padding))
    count = {"step": saved[_STEP]} if _STEP in saved else {}
    groups = saved.get(_GROUPS) or [{**each, **count} for each in _settings_of(zero)]
    return {"state": state, "param_groups": groups}


def resume_exactly(module: Any) -> None:
    """Saves the groups' settings too, and loads a rank's state as from any other checkpoint."""
    kind = module.DeepSpeedZeroOptimizer

    @wrap(kind, "_get_state_without_padding")
    def trim(original: Function, zero: Any, state: dict[str, Any], padding: int) -> Any:
        padded = {key: value for key, value in state.items() if _has_padding(value)}
        return {**state, **original(zero, padded, padding)}

    @wrap(kind, "state_dict")
    def save(original: Function, zero: Any) -> Any:
        saved = original(zero)
        if zero.elastic_checkpoint:
            saved[_GROUPS] = _settings_of(zero)
        return saved

    @wrap(kind, "_load_legacy_checkpoint")
    def load(
        original: Function,
        zero: Any,
        state_dict_list: list[Any],
        load_optimizer_states: bool = True,
        load_from_fp32_weights: bool = False,
    ) -> Any:
        files, group = list(state_dict_list), zero.dp_process_group
        if load_optimizer_states and len(files) == module.dist.get_world_size(group=group):
            rank = module.dist.get_rank(group=group)
            if isinstance(files[rank][_STATE], list):
                files[rank] = {**files[rank], _STATE: _as_torch_saves_it(zero, files[rank])}
        return original(zero, files, load_optimizer_states, load_from_fp32_weights)
