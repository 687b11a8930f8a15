"""Finds where each parameter's values lie in the master weights that the optimizer steps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """This rank's part of one parameter."""

    param: Tensor
    start: int  # in the master
    skipped: int  # the values of the parameter that come before it
    size: int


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


def _over_views(tensor: Tensor, partition: Tensor, params: Iterable[Tensor]) -> Master:
    """Describes the master of `partition`, a slice of the buffer of which `params` are views."""
    pieces, first = [], int(partition.storage_offset())
    for param in params:
        offset = int(param.storage_offset()) - first
        start, end = max(offset, 0), min(offset + param.numel(), partition.numel())
        if start < end:
            pieces.append(Piece(param=param, start=start, skipped=start - offset, size=end - start))
    return Master(tensor, sorted(pieces, key=lambda piece: piece.start), is_flat=True)


def _over_partitions(tensor: Tensor, params: Iterable[Any]) -> Master:
    pieces, start = [], 0
    for param in params:
        pieces.append(Piece(param=param, start=start, skipped=0, size=param.partition_numel()))
        start += param.partition_numel()
    return Master(tensor, pieces, is_flat=True)


def whole(tensor: Tensor, param: Tensor) -> Master:
    piece = Piece(param=param, start=0, skipped=0, size=param.numel())
    return Master(tensor, [piece], is_flat=False)


def _of_this_rank(wrapper: Any, partitioned: list[list[Tensor]]) -> Iterator[Tensor]:
    from deepspeed import comm

    for partitions, group in zip(partitioned, wrapper.real_dp_process_group):
        yield partitions[comm.get_rank(group=group)]


def find(wrapper: Any) -> tuple[list[Master], list[list[Tensor]]] | None:
    """Returns the masters of one of DeepSpeed's optimizer wrappers, and its groups of parameters.

    Returns None for any other object. That includes subclasses, such as ZenFlow's, which lay their
    masters out in their own way.
    """
    kind = type(wrapper).__name__
    if kind == "DeepSpeedZeroOptimizer_Stage3":
        groups = wrapper.fp16_groups
        return list(map(_over_partitions, wrapper.fp32_partitioned_groups_flat, groups)), groups
    if kind == "FP16_UnfusedOptimizer":
        groups = wrapper.fp16_groups
        return [
            each for pair in zip(wrapper.fp32_groups, groups) for each in map(whole, *pair)
        ], groups
    if kind == "DeepSpeedZeroOptimizer":
        tensors, groups = wrapper.single_partition_of_fp32_groups, wrapper.bit16_groups
        partitions = _of_this_rank(wrapper, wrapper.parallel_partitioned_bit16_groups)
    elif kind == "BF16_Optimizer":
        tensors, groups = wrapper.fp32_groups_flat_partition, wrapper.bf16_groups
        partitions = _of_this_rank(wrapper, wrapper.bf16_partitioned_groups)
    elif kind == "FP16_Optimizer":
        tensors, groups = wrapper.fp32_groups_flat, wrapper.fp16_groups
        partitions = iter(wrapper.fp16_groups_flat)
    else:
        return None
    return list(map(_over_views, tensors, partitions, groups)), groups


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
