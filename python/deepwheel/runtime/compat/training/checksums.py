"""Notices changes to the weights through `.data`, which torch does not count."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...native.files.checksums import fingerprint

_WORD = 8  # bytes
_STRIDE = 65521  # words; a prime, so that rows which change places land in other sums
# The parameters are views of these.
_BUFFERS = ("bit16_groups_flat", "bf16_groups_flat", "fp16_groups_flat")


def checksum(values: Tensor) -> Tensor:
    """Returns bytes that change when the tensor's do, after one pass at the speed of memory.

    On a GPU they are the sums of every `_STRIDE`th word, which are exact in any order.
    """
    data = values.detach().reshape(-1).view(torch.uint8)
    if data.is_cpu:
        return torch.tensor([fingerprint(data)], device="cpu").view(torch.uint8)
    first = -data.storage_offset() % _WORD
    rows = max(0, len(data) - first) // (_STRIDE * _WORD)
    if not rows:
        return data.clone()
    end = first + rows * _STRIDE * _WORD
    sums = data[first:end].view(torch.int64).view(rows, _STRIDE).sum(0)
    return torch.cat([data[:first], sums.view(torch.uint8), data[end:]])


def _places_in(buffer: Tensor, params: list[Tensor]) -> dict[Tensor, slice]:
    starts = {each: (each.data_ptr() - buffer.data_ptr()) // each.element_size() for each in params}
    return {
        each: slice(start, start + each.numel())
        for each, start in starts.items()
        if each.numel() and 0 <= start < buffer.numel()
    }


def _take_back(buffer: Tensor, places: dict[Tensor, slice]) -> None:
    """Moves values that were assigned to `.data` into the buffer, which the step writes."""
    address, size = buffer.data_ptr(), buffer.element_size()
    for each, place in places.items():
        if each.data_ptr() != address + place.start * size:
            own = buffer.detach()[place]
            if (each.dtype, each.device, each.numel()) == (own.dtype, own.device, own.numel()):
                each.data = own.view(each.shape).copy_(each.detach().clone())


class Checksums:
    """The checksums of the weights that one of DeepSpeed's optimizer wrappers trains."""

    def __init__(self, wrapper: Any, groups: list[list[Tensor]]) -> None:
        self._wrapper, self._groups = wrapper, groups
        self._places = list(map(_places_in, self._buffers(), groups))
        self.note()

    def _buffers(self) -> list[Tensor]:
        has = vars(self._wrapper)
        return next((has[name] for name in _BUFFERS if name in has), [])

    def _read(self) -> list[Tensor]:
        groups = self._groups
        if buffers := self._buffers():
            # Weights that are their own master cannot leave it behind.
            masters = vars(self._wrapper).get("single_partition_of_fp32_groups", ())
            shared = {(each.data_ptr(), len(each)) for each in masters}
            groups = [[each] for each in buffers if (each.data_ptr(), len(each)) not in shared]
        return [torch.cat([checksum(each) for each in group]) for group in groups if group]

    def note(self) -> None:
        self._sums = self._read()

    def have_changed(self) -> bool:
        """Whether the weights differ from those of the last call, or of the last note()."""
        for buffer, places in zip(self._buffers(), self._places):
            _take_back(buffer, places)
        earlier, self._sums = self._sums, self._read()
        pairs = zip(earlier, self._sums)
        return len(earlier) != len(self._sums) or not all(
            torch.equal(old, new.to(old.device)) for old, new in pairs
        )
