"""Completes the load of a universal checkpoint, which holds only what the optimizer trains."""

from __future__ import annotations

import re
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..checkpoints import reading
from ..patching import Function, swapped, wrap

_SHARES = "frozen_param_fragments"
_ONE_SLICE = SimpleNamespace(
    get_tensor_model_parallel_rank=lambda: 0,
    get_tensor_model_parallel_world_size=lambda: 1,
    get_slice_parallel_world_size=lambda: 1,
)


def _read(path: Path) -> dict[str, Any]:
    state: dict[str, Any] = reading.load(path, "cpu", mmap=True)  # Few of its tensors are used.
    return state


def _frozen_weights(path: Path, state: dict[str, Any]) -> dict[str, list[torch.Tensor]]:
    """Returns the pieces of each frozen weight. ZeRO-3 saved one in each rank's file."""
    names = state.get(_SHARES) or {}
    if not names or not path.name.startswith("zero_pp_rank_"):
        return {name: [weight] for name, weight in names.items()}
    files = (
        re.sub(r"\d+", str(rank), path.name, count=1) for rank in range(state["dp_world_size"])
    )
    ranks = [_read(path.with_name(file))[_SHARES] for file in files]
    return {name: [each[name] for each in ranks] for name in names}


@torch.no_grad()
def _restore(model: torch.nn.Module, path: Path) -> None:
    from deepspeed.runtime.zero import GatheredParameters

    state = _read(path)
    saved = state.get("module") or {}
    for name, buffer in model.named_buffers():
        if name in saved:
            buffer.copy_(saved[name])
    frozen = _frozen_weights(path, state)
    for name, weight in model.named_parameters():
        if name in frozen and weight.is_floating_point():
            whole = torch.cat([each.flatten() for each in frozen[name]])
            with GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(whole[: weight.numel()].view_as(weight))


def load_the_rest(module: Any) -> None:
    """Takes buffers and frozen weights from the model's own file, which the converter copies."""

    @wrap(module.DeepSpeedEngine, "_load_checkpoint")
    def load(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        path, client_state = original(self, *args, **kwargs)
        if not path or not self.load_universal_checkpoint():
            return path, client_state
        # With a sliced model, a file holds only part of a weight.
        was_sliced = any(Path(path).parent.glob("*mp_rank_01_model_states.pt"))
        if not (was_sliced or self.mp_world_size > 1 or self.has_moe_layers):
            _restore(self.module, Path(path))
        return path, client_state


def _make_room_for_moments(wrapper: Any, steps: int) -> None:
    """Creates Adam's state. These releases load into state that exists, and save no step count."""
    optimizer = wrapper.optimizer
    counts_in_tensors = type(optimizer).__module__.startswith("torch.")
    weights = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
    for group, members in zip(optimizer.param_groups, weights):
        flat = group["params"][0]
        moments = {key: torch.zeros_like(flat) for key in ("exp_avg", "exp_avg_sq")}
        count = torch.tensor(float(steps)) if counts_in_tensors else steps
        optimizer.state[flat] = {"step": count, **moments}
        for mapping in (each._hp_mapping for each in members if each._hp_mapping is not None):
            place = mapping.hp_fragment_address
            mapping.optim_fragment = {
                key: value.narrow(0, place.start, place.numel) for key, value in moments.items()
            }


def load_moments(module: Any) -> None:
    """Loads a universal checkpoint on any torch, and into an optimizer that has taken no step."""

    @wrap(module.DeepSpeedEngine, "_load_zero_checkpoint")
    def load(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.load_universal_checkpoint():
            return original(self, *args, **kwargs)
        wrapper = self.optimizer
        with ExitStack() as changes:
            if hasattr(wrapper, "_load_hp_checkpoint_state"):
                _make_room_for_moments(wrapper, self.global_steps - self.skipped_steps)
                changes.enter_context(swapped(wrapper, "mpu", wrapper.mpu or _ONE_SLICE))
            return original(self, *args, **kwargs)

    if hasattr(module.DeepSpeedEngine, "update_optimizer_step"):

        @wrap(module.DeepSpeedEngine, "_load_checkpoint")
        def count(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
            path, client_state = original(self, *args, **kwargs)
            if path and self.load_universal_checkpoint():
                # DeepSpeed takes Adam's count from this key, which only Megatron saves.
                client_state.setdefault("iteration", self.global_steps - self.skipped_steps - 1)
            return path, client_state


def keep_the_views(module: Any) -> None:
    """Keeps each weight's views on its master and its moments, when a load makes new moments."""

    @wrap(module, "map_to_flat_opt_states")
    def _(original: Function, flat: torch.Tensor, weights: Any, states: Any, keys: Any) -> None:
        mappings = [each._hp_mapping for each in weights if each._hp_mapping is not None]
        masters = [each.hp_fragment for each in mappings]
        original(flat, weights, states, keys)
        for mapping, master in zip(mappings, masters):
            mapping.hp_fragment = master
            mapping.set_optim_state_fragment(flat, states[flat])
