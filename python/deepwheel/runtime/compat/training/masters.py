"""Finds an engine's optimizers, and the master weights that they step."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .pieces import Piece, pieces_by_master, whole_piece

# Where each of DeepSpeed's optimizer wrappers keeps the model's parameters.
_GROUPS = {
    "DeepSpeedZeroOptimizer": "bit16_groups",
    "DeepSpeedZeroOptimizer_Stage3": "fp16_groups",
    "BF16_Optimizer": "bf16_groups",
    "FP16_Optimizer": "fp16_groups",
    "FP16_UnfusedOptimizer": "fp16_groups",
}


class Master(NamedTuple):
    """A tensor that the optimizer steps, and the pieces in it, in order."""

    tensor: Tensor
    pieces: list[Piece]
    is_flat: bool  # Otherwise it stands for one parameter, or is that parameter.


def wrapper_class(module: Any) -> Any:
    """Returns the optimizer wrapper that one of DeepSpeed's modules defines."""
    for value in vars(module).values():
        is_own_class = isinstance(value, type) and value.__module__ == module.__name__
        if is_own_class and hasattr(value, "refresh_fp32_params"):
            return value
    raise LookupError("it defines no optimizer wrapper")


def groups_of(wrapper: Any) -> list[list[Tensor]]:
    """Returns the groups of the model's parameters that one of DeepSpeed's wrappers trains."""
    groups: list[list[Tensor]] = getattr(wrapper, _GROUPS[type(wrapper).__name__])
    return groups


def whole(param: Tensor) -> Master:
    return Master(param, [whole_piece(param)], is_flat=False)


def find(wrapper: Any) -> tuple[list[Master], list[list[Tensor]]] | None:
    """Returns the masters of one of DeepSpeed's optimizer wrappers, and its groups of parameters.

    Returns None for any other object. That includes subclasses, which step in their own way.
    """
    kind = type(wrapper).__name__
    if kind not in _GROUPS:
        return None
    is_flat = kind != "FP16_UnfusedOptimizer"
    found = [
        Master(tensor, [each for each in pieces if each.length], is_flat)
        for tensor, pieces in pieces_by_master(wrapper).items()
    ]
    return found, groups_of(wrapper)


def on_any_rank(engine: Any, flags: list[bool]) -> list[bool]:
    """Returns, for each flag, whether it is set on any data-parallel rank."""
    from deepspeed import comm

    group = engine.seq_data_parallel_group
    if comm.get_world_size(group=group) == 1:
        return flags
    votes = torch.tensor(flags, dtype=torch.uint8, device=engine.device)
    comm.all_reduce(votes, op=comm.ReduceOp.MAX, group=group)
    return votes.bool().tolist()


def optimizers_of(engine: Any) -> list[Any]:
    """Returns the optimizers that step an engine's masters. Partial offload has two."""
    wrapper = engine.optimizer
    if isinstance(wrapper, type(engine.basic_optimizer)):
        return [wrapper]
    found = (wrapper.optimizer, getattr(wrapper, "backup_optimizer", None))
    return [each for each in found if each is not None]
