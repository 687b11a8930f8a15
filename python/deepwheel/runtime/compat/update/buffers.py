"""Sizes ZeRO's buckets and swap buffers by the model. Stock's defaults take gigabytes for any."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ...native import memory
from ...native.files import locked
from ..patching import Function, overridden, swapped, wrap
from .plan import plan_of


def cap_buckets(module: Any) -> None:
    """Makes the bucket of gradients no larger than all of them together."""
    if kind := getattr(module, "DeepSpeedZeroOptimizer_Stage3", None):

        @wrap(kind, "_setup_for_real_optimizer")
        def _stage_3(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
            total = sum(each.ds_numel for group in zero.fp16_groups for each in group)
            # Some releases leave the last place empty.
            zero.reduce_bucket_size = min(zero.reduce_bucket_size, total + 1)
            original(zero, *args, **kwargs)

        return

    @wrap(module.DeepSpeedZeroOptimizer, "__init__")
    def _(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        original(zero, *args, **kwargs)
        total = sum(each.numel() for each in zero.bit16_groups_flat)
        zero.reduce_bucket_size = min(zero.reduce_bucket_size, total + 1)


class _GrowingBuffers:
    """Stands in for the tensor that holds all the buffers of the parameters' swapper."""

    def __init__(self, stride: int, dtype: torch.dtype) -> None:
        self._stride, self._dtype = stride, dtype
        self._buffers: dict[int, Tensor] = {}

    def narrow(self, dimension: int, start: int, length: int) -> Tensor:
        number = start // self._stride
        if number not in self._buffers or len(self._buffers[number]) < length:
            self._buffers.pop(number, None)
            self._buffers[number] = locked.zeros(length, self._dtype)
        return self._buffers[number][:length]


def _add_buffers_when_short(kind: Any) -> None:
    """Lets a layer have as many buffers as it needs. Prefetching keeps to the usual number."""

    def free(swapper: Any) -> int:
        return len(swapper.available_buffer_ids)

    def ensure(swapper: Any, count: int) -> None:
        while swapper._deepwheel_may_add and free(swapper) < count:
            # The first in the list is taken last.
            swapper.available_buffer_ids.insert(0, swapper.param_buffer_count)
            swapper.param_buffer_count += 1

    @wrap(kind, "available_swap_in_buffers")
    def _for_prefetching(original: Function, swapper: Any) -> int:
        added: int = swapper.param_buffer_count - swapper.swap_config.buffer_count
        return max(free(swapper) - added, 0)

    @wrap(kind, "swap_in")
    def _read(original: Function, swapper: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        ensure(swapper, len(params))
        return original(swapper, params, *args, **kwargs)

    def take_one(original: Function, swapper: Any, *args: Any, **kwargs: Any) -> Any:
        ensure(swapper, 1)
        with overridden(swapper, available_swap_in_buffers=lambda: free(swapper)):
            return original(swapper, *args, **kwargs)

    wrap(kind, "get_buffer")(take_one)
    wrap(kind, "swap_into_buffer")(take_one)


def grow_parameter_buffers(module: Any) -> None:
    """Gives each of the parameters' swap buffers only the size of what it has had to hold.

    Under zero.Init the swapper exists before the model does, so it cannot ask.
    """
    kind = module.AsyncPartitionedParameterSwapper

    @wrap(kind, "_configure_aio")
    def _configure(original: Function, swapper: Any, config: Any) -> None:
        memory.stop_keeping_freed_tensors()
        offload = config.zero_config.offload_param
        with overridden(offload, buffer_size=1):
            original(swapper, config)
        given = config._param_dict["zero_optimization"]["offload_param"]
        swapper.elements_per_buffer = offload.buffer_size if "buffer_size" in given else sys.maxsize
        swapper._deepwheel_may_add = "buffer_count" not in given
        swapper.aligned_elements_per_buffer = stride = swapper._io_aligned_numel(
            offload.buffer_size
        )
        swapper.buffers = _GrowingBuffers(stride, swapper.dtype)

    _add_buffers_when_short(kind)
    reserve = kind.reserve_partitioned_swap_space

    @wrap(kind, "reserve_partitioned_swap_space")
    def _reserve_later(original: Function, swapper: Any, sizes: list[int]) -> None:
        swapper._deepwheel_sizes = sizes

    @wrap(kind, "swap_out_partitioned_params")
    def _swap_out(original: Function, swapper: Any, *args: Any, **kwargs: Any) -> None:
        if sizes := vars(swapper).pop("_deepwheel_sizes", None):
            reserve(swapper, sizes)
        original(swapper, *args, **kwargs)


class _BuffersOnLoan:
    """Stands in for the optimizer's pool of swap buffers. Each lasts only while it is in use."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def allocate(self, num_elems: int, count: int, dtype: torch.dtype) -> list[Tensor]:
        return [locked.zeros(num_elems, dtype) for _ in range(count)]

    def allocate_all(self, num_elems: int, dtype: torch.dtype) -> list[Tensor]:
        return self.allocate(num_elems, 1, dtype)

    def free(self, buffers: object) -> None:
        pass


def lend_optimizer_buffers(module: Any) -> None:
    """Keeps no buffers for whole sub-groups where the step streams them."""

    @wrap(module.DeepSpeedZeroOptimizer_Stage3, "_configure_tensor_swapping")
    def _(original: Function, zero: Any, offload: Any, aio_config: Any) -> None:
        from deepspeed.runtime.swap_tensor import optimizer_utils

        memory.stop_keeping_freed_tensors()
        with ExitStack() as changes:
            if plan_of(zero):
                changes.enter_context(swapped(optimizer_utils, "SwapBufferManager", _BuffersOnLoan))
                changes.enter_context(overridden(offload, pipeline=False))  # The stream overlaps.
            original(zero, offload, aio_config)


def keep_swapped_dtype(module: Any) -> None:
    """Keeps the dtype of a master that has gone back to disk. Stock makes it float32."""

    @wrap(module.SwapTensorContext, "release_memory")
    def _(original: Function, context: Any) -> None:
        placeholder = context.compute_tensor.new_empty(0)
        original(context)
        context.compute_tensor.data = placeholder
