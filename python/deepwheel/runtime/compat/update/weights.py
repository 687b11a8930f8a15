"""The places where a step puts a master's new weights: host memory, a GPU or files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..offload.parameters import is_on_disk, read_partition
from .sums import host_zeros

# The values of a master that are stepped at a time, while other pieces travel.
PIECE = 1 << 22


class Weights(Protocol):
    is_direct: bool  # whether place() gives the weights themselves, for any number of values

    def place(self, start: int, stop: int) -> Tensor:
        """Returns the tensor that is to receive these weights."""

    def send(self, start: int, values: Tensor) -> None:
        """Starts moving the tensor that place() last returned to where it belongs."""


def share_if_equal(master: Tensor, weights: Tensor) -> None:
    """Lets weights on the host be their own master, if it would only be a copy of them."""
    if weights.is_cpu and (weights.dtype, weights.shape) == (master.dtype, master.shape):
        master.data = weights.data


class Staging:
    """Two host buffers: a step fills one while the other is on its way."""

    def __init__(self, is_locked: bool) -> None:
        self._is_locked = is_locked
        self._buffers = [torch.empty(0, dtype=torch.uint8, device="cpu")] * 2
        self.wait_for_last: Any = None

    def next(self, count: int, dtype: torch.dtype) -> Tensor:
        self._buffers.reverse()
        if len(self._buffers[0]) < (size := count * dtype.itemsize):
            self._buffers[0] = host_zeros(size, torch.uint8, self._is_locked)
        return self._buffers[0][:size].view(dtype)

    def wait(self) -> None:
        wait, self.wait_for_last = self.wait_for_last, None
        if wait:
            wait()


class InMemory:
    """Weights in one flat tensor."""

    def __init__(self, flat: Tensor, staging: Staging) -> None:
        self._flat, self._staging, self.is_direct = flat.data, staging, flat.is_cpu

    def place(self, start: int, stop: int) -> Tensor:
        if self.is_direct:
            return self._flat[start:stop]
        return self._staging.next(stop - start, self._flat.dtype)

    def send(self, start: int, values: Tensor) -> None:
        from deepspeed.accelerator import get_accelerator

        if not self.is_direct:
            self._staging.wait()
            self._flat.narrow(0, start, len(values)).copy_(values, non_blocking=True)
            self._staging.wait_for_last = get_accelerator().current_stream().synchronize


def _overlaps(params: Sequence[Any], start: int, stop: int) -> Iterator[tuple[Any, int, slice]]:
    """Yields each parameter in a range of a sub-group, its first value there, and their place."""
    offset = 0
    for param in params:
        low, high = max(start, offset), min(stop, offset + param.ds_tensor.ds_numel)
        if low < high:
            yield param, low - offset, slice(low - start, high - start)
        offset += param.ds_tensor.ds_numel


class Scattered:
    """The partitions of a sub-group under ZeRO-3, of which the larger are in files."""

    is_direct = False

    def __init__(self, params: Sequence[Any], staging: Staging) -> None:
        self._params, self._staging, self._swapper = params, staging, params[0].nvme_swapper
        self._swapper.synchronize_reads()
        if self._swapper.pending_writes:
            staging.wait()  # The swapper counts the requests of its handle.
            self._swapper.synchronize_writes()

    def _path(self, param: Any) -> Path:
        return Path(self._swapper.get_path(param, must_exist=True))

    def place(self, start: int, stop: int) -> Tensor:
        return self._staging.next(stop - start, self._params[0].dtype)

    def send(self, start: int, values: Tensor) -> None:
        self._staging.wait()
        handle = self._swapper.aio_write_handle
        self._staging.wait_for_last = handle.wait
        for param, first, where in _overlaps(self._params, start, start + len(values)):
            part = values[where]
            if param.ds_tensor.status.name == "AVAILABLE":
                param.ds_tensor.data.narrow(0, first, len(part)).copy_(part)
            if is_on_disk(param):
                handle.async_pwrite(part, self._path(param), first * part.element_size())


def pieces_of_weights(zero: Any, index: int) -> Iterator[Tensor]:
    """Yields the present weights of a sub-group of ZeRO-3, in order."""
    for param in zero.fp16_groups[index]:
        yield from read_partition(param).split(PIECE)  # type: ignore[no-untyped-call]
