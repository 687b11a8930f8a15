"""The slow path of an optimizer step.

It checks each tensor, with errors that name it, and makes contiguous copies of those that native
code cannot use directly.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..abi import Rule
from ..executor import gpu_of
from ..extents import check_extent
from ..tensors import DeviceError, check_dense, check_typed, check_writable
from .batch import Batch
from .moments import BLOCKS, bytes_for


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


class Staging:
    """A batch's tensors, checked, and copied where they are not contiguous or not on the device.

    An original that was copied changes only in write_back().
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._write_backs: list[Callable[[], object]] = []
        self.operands: dict[str, list[Tensor]] = {name: [] for name in batch.operands}
        self.copies: list[Tensor | None] = []
        for row in range(len(batch)):
            staged = self._stage(row)
            self.copies.append(staged.pop("copy", None))
            for name, tensor in staged.items():
                self.operands[name].append(tensor)

    @torch.inference_mode()  # which may write to any tensor, so that no write fails halfway
    def write_back(self) -> None:
        for write in self._write_backs:
            write()

    def _stage(self, row: int) -> dict[str, Tensor]:
        tensors = {name: column[row] for name, column in self._batch.operands.items()}
        if (copy := self._batch.copies[row]) is not None:
            tensors["copy"] = copy
        label = self._batch.label(row)
        grad = tensors["grad"]
        if self._batch.rule is Rule.ADAGRAD and isinstance(grad, Tensor) and grad.is_sparse:
            return self._stage_touched_rows(tensors, label)

        self._check(tensors, label)
        param = tensors["param"]
        # Tensors that share a layout such as channels_last need no copy, once seen in memory order.
        if all(tensor.shape == param.shape for tensor in tensors.values()):
            order = _memory_order(param)
            tensors = {name: tensor.permute(order) for name, tensor in tensors.items()}
        return {name: self._reachable(name, each, param.device) for name, each in tensors.items()}

    def _reachable(self, name: str, tensor: Tensor, device: torch.device) -> Tensor:
        if tensor.is_contiguous() and tensor.device == device:
            return tensor
        if name == "copy":
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        else:
            staged = tensor.contiguous()
        if name != "grad":
            self._write_backs.append(partial(tensor.data.copy_, staged))
        return staged

    def _stage_touched_rows(self, tensors: dict[str, Tensor], label: str) -> dict[str, Tensor]:
        grad = tensors.pop("grad")
        self._check(tensors, label)
        for name, tensor in tensors.items():
            if tensor.shape != grad.shape:
                raise ValueError(
                    f"grad of {label} has shape {tuple(grad.shape)}, "
                    f"but {name} has {tuple(tensor.shape)}"
                )
        check_extent(f"grad of {label}", grad._indices())
        check_extent(f"grad of {label}", grad._values())
        grad = grad.coalesce()
        where = tuple(grad.indices())
        staged = {name: tensor[where].contiguous() for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            self._write_backs.append(partial(tensor.data.index_put_, where, staged[name]))
        staged["grad"] = grad.values().contiguous()
        self._check(staged, label)
        return staged

    def _check(self, tensors: dict[str, Tensor], label: str) -> None:
        for name, tensor in tensors.items():
            if name == BLOCKS:
                check_typed(f"{name} of {label}", tensor, torch.uint8)
            else:
                check_dense(f"{name} of {label}", tensor)
            if name != "grad":
                check_writable(f"{name} of {label}", tensor)

        param = tensors["param"]
        if self._batch.cpu_only and not param.is_cpu:
            raise DeviceError(
                f"param of {label} is on {param.device}. Offload the optimizer to the CPU in the "
                "ZeRO configuration, or use a fused one."
            )
        gpu_of(param.device, f"param of {label}")
        for name, tensor in tensors.items():
            if name != "copy" and tensor.device != param.device:
                raise DeviceError(
                    f"{name} of {label} is on {tensor.device}, but param is on {param.device}. "
                    "Move them to one device."
                )
            if tensor.numel() != (bytes_for(param.numel()) if name == BLOCKS else param.numel()):
                is_state = name in self._batch.state_keys
                raise ValueError(
                    f"{name} of {label} has {tensor.numel()} values, but param has "
                    f"{param.numel()}. "
                    + ("Is the state from another model?" if is_state else "Give it the same size.")
                )
        first, last = (self._batch.state_keys[end] for end in (0, -1))
        if tensors[first].dtype != tensors[last].dtype:
            raise TypeError(
                f"{last} of {label} is {tensors[last].dtype}, but {first} is "
                f"{tensors[first].dtype}. Convert them to one type."
            )
