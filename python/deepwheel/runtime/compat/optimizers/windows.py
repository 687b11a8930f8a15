"""Lets the `safe_*_optimizer_state` functions read and write moments that are kept in 8 bits."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...native.abi import BLOCK_BYTES, Rule
from ...native.optimizers.moments import BLOCKS, Window
from ..offload.restoring import swap_file
from ..patching import Function, swapped, wrap

_ACCESSORS = (
    "get_full_hp_param",
    "get_local_fp32_param",
    "set_full_hp_param",
    "set_local_hp_param",
)


def is_packed(state: dict[str, Any], key: object) -> bool:
    return key in Rule.ADAM.moments and BLOCKS in state and key not in state


@contextmanager
def _opened(blocks: Tensor, start: int, count: int, writes: bool) -> Iterator[dict[str, Tensor]]:
    """Gives a range's moments in float32, by their names."""
    window = Window(blocks, start, count)
    yield window.moments
    if writes:
        window.store()


def _blocks_of(zero: Any, master: Tensor) -> Tensor:
    blocks: Tensor = zero.optimizer.state[master][BLOCKS]
    if blocks.numel():
        return blocks
    path = swap_file(zero.optimizer_swapper.swap_folder, BLOCKS, master)
    size = path.stat().st_size
    mapped = torch.from_file(str(path), shared=True, size=size, dtype=torch.uint8, device="cpu")
    return mapped.view(-1, BLOCK_BYTES)


def _access_stage_3(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(zero, *args, **kwargs).arguments
    param, key = given["param"], given.get("optim_state_key")
    if key is None or not param.requires_grad:
        return original(zero, *args, **kwargs)
    index, start, count = zero.grad_position[zero.get_param_id(param)]
    master = zero.fp32_partitioned_groups_flat[index]
    if not is_packed(state := zero.optimizer.state.get(master, {}), key):
        return original(zero, *args, **kwargs)
    with _opened(_blocks_of(zero, master), start, count, "value" in given) as moments:
        state[key] = SimpleNamespace(narrow=lambda *where: moments[key])
        try:
            return original(zero, *args, **kwargs)
        finally:
            del state[key]


def _access_fragment(original: Function, param: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(param, *args, **kwargs).arguments
    mapping = param._hp_mapping
    if hasattr(mapping, "owner") and (owner := mapping.owner()) is not None:
        master = owner.optimizer.param_groups[mapping.param_group_index]["params"][0]
        if is_packed(state := owner.optimizer.state.get(master, {}), given.get("optim_state_key")):
            place = mapping.hp_fragment_address
            with (
                _opened(state[BLOCKS], place.start, place.numel, "value" in given) as moments,
                swapped(mapping, "optim_fragment", moments),
            ):
                return original(param, *args, **kwargs)
    return original(param, *args, **kwargs)


def note_owners(module: Any) -> None:
    """Lets each parameter find the optimizer wrapper that holds its master, below ZeRO-3."""
    kind = getattr(module, "BF16_Optimizer", None) or module.DeepSpeedZeroOptimizer

    @wrap(kind, "_link_all_hp_params")
    def _(original: Function, wrapper: Any) -> None:
        original(wrapper)
        for group in getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups:
            for param in (each for each in group if each._hp_mapping is not None):
                param._hp_mapping.owner = weakref.ref(wrapper)


def reach_packed_moments(module: Any) -> None:
    """Gives DeepSpeed's accessors the moments of one parameter in float32, and packs any change."""
    if module.__name__.endswith(".tensor_fragment"):
        wrap(module, "get_full_hp_param")(_access_fragment)
        wrap(module, "set_full_hp_param")(_access_fragment)
    elif kind := getattr(module, "DeepSpeedZeroOptimizer_Stage3", None):
        for name in (each for each in _ACCESSORS if hasattr(kind, each)):
            wrap(kind, name)(_access_stage_3)
    else:
        note_owners(module)
