"""Finds each parameter within the flat master weights that DeepSpeed hands to an optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A key in a master tensor's optimizer state. The fix for idle weights steps slices of a master only
# if all its state can be sliced, so this entry keeps it whole.
KEEP_WHOLE = "keep_whole"


@dataclass(frozen=True)
class Piece:
    """The run of a parameter's elements that this rank holds. It may be empty."""

    parameter: Any
    shape: torch.Size  # of the whole parameter
    start: int  # in the flattened parameter
    length: int
    offset: int  # in the master weights
    ranks: Any = None  # the process group that shares the master weights
    is_split: bool = False  # whether several ranks hold some of it

    def of(self, flat: Tensor) -> Tensor:
        """Returns this piece's part of a tensor that is laid out as the master weights are."""
        return flat.view(-1)[self.offset : self.offset + self.length]

    def within(self, whole: Tensor) -> Tensor:
        """Returns this piece's part of a tensor that has the parameter's size."""
        return whole.reshape(-1)[self.start : self.start + self.length]

    def gathered(self, flat: Tensor) -> Tensor:
        """Returns all the parameter's part of `flat`, on the accelerator.

        If the piece is split, every rank must call it.
        """
        from deepspeed import comm

        whole = torch.zeros(self.shape, dtype=flat.dtype, device=accelerator_device())
        self.within(whole).copy_(self.of(flat))
        if self.is_split:
            comm.all_reduce(whole, group=self.ranks)
        return whole


def accelerator_device() -> torch.device:
    from deepspeed.accelerator import get_accelerator

    return torch.device(get_accelerator().current_device_name())


def whole_piece(parameter: Tensor) -> Piece:
    return Piece(parameter, parameter.shape, 0, parameter.numel(), 0)


def _of_a_buffer(parameters: Sequence[Tensor], buffer: Tensor, ranks: Any) -> Iterator[Piece]:
    """Stages 1 and 2 give each rank an equal run of one buffer, which the parameters view."""
    from deepspeed import comm

    size = buffer.numel() // comm.get_world_size(ranks)
    mine = size * comm.get_rank(ranks)
    for each in parameters:
        if each.numel():
            first = (each.data_ptr() - buffer.data_ptr()) // buffer.element_size()
            end = first + each.numel()
            start = max(first, mine)
            length = max(0, min(end, mine + size) - start)
            is_split = first // size != (end - 1) // size
            yield Piece(each, each.shape, start - first, length, start - mine, ranks, is_split)


def _of_a_sub_group(parameters: Sequence[Any]) -> Iterator[Piece]:
    """Stage 3 gives each rank an equal run of every parameter."""
    from deepspeed import comm

    offset = 0
    for each in parameters:
        ranks, size = each.ds_process_group, each.partition_numel()
        start = size * comm.get_rank(ranks)
        length = max(0, min(size, each.ds_numel - start))
        if each.ds_numel:
            is_split = comm.get_world_size(ranks) > 1
            yield Piece(each, torch.Size(each.ds_shape), start, length, offset, ranks, is_split)
        offset += size


def _side_by_side(parameters: Sequence[Tensor]) -> Iterator[Piece]:
    offset = 0
    for each in parameters:
        yield Piece(each, each.shape, 0, each.numel(), offset)
        offset += each.numel()


def pieces_by_master(wrapper: Any) -> dict[Tensor, list[Piece]]:
    """Maps each master tensor of an engine's optimizer to its pieces, in one order on all ranks.

    It is empty for an optimizer that steps the model's own parameters.
    """
    has = vars(wrapper)
    if masters := has.get("fp32_partitioned_groups_flat"):
        found = map(_of_a_sub_group, wrapper.fp16_groups)
    elif masters := has.get("single_partition_of_fp32_groups"):
        groups, buffers = wrapper.round_robin_bit16_groups, wrapper.bit16_groups_flat
        found = map(_of_a_buffer, groups, buffers, wrapper.real_dp_process_group)
    elif masters := has.get("fp32_groups_flat_partition"):
        groups, buffers = wrapper.bf16_groups, wrapper.bf16_groups_flat
        found = map(_of_a_buffer, groups, buffers, wrapper.real_dp_process_group)
    elif masters := has.get("fp32_groups_flat"):
        found = map(_side_by_side, wrapper.fp16_groups)
    else:
        masters = [each for group in has.get("fp32_groups", ()) for each in group]
        found = map(_side_by_side, ([p] for group in has.get("fp16_groups", ()) for p in group))
    return {master: list(pieces) for master, pieces in zip(masters, found)}
