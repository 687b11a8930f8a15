"""Fixes for how ZeRO-1 and 2 collect the gradients of a step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..patching import Function, overridden, replace, wrap
from .boundary import is_boundary


class _OffloadedSums:
    """Sums gradients on the host, and leaves each parameter's total in its master's gradient.

    Between batches a sum waits in the type of the gradients, which halves the traffic to the GPU.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # These two go by ZeRO's id of a parameter.
        self._so_far: dict[int, Tensor] = {}

    @staticmethod
    def _total(zero: Any, key: int) -> Tensor:
        group, _, start, size = zero.grad_position[key]
        return zero.single_partition_of_fp32_groups[group].grad.narrow(0, start, size)  # type: ignore[no-any-return]

    def _buffer(self, zero: Any, key: int, total: Tensor) -> Tensor:
        from deepspeed.accelerator import get_accelerator

        dtype = zero.gradient_accumulation_dtype
        if dtype.itemsize >= total.element_size():
            return total
        if key not in self._buffers:
            buffer = torch.empty_like(total, dtype=dtype)
            is_pinned = zero.cpu_offload_pin_memory
            self._buffers[key] = get_accelerator().pin_memory(buffer) if is_pinned else buffer
        return self._buffers[key]

    def add(self, zero: Any, param: Tensor) -> None:
        key = zero.get_param_id(param)
        _, skipped, _, size = zero.grad_position[key]
        grad = (
            zero.get_param_gradient_attribute(param).detach().reshape(-1).narrow(0, skipped, size)
        )
        if key in self._so_far:
            grad = self._so_far[key].to(grad.device, non_blocking=True) + grad
        target = self._total(zero, key)
        if is_boundary(zero):
            zero.norm_for_param_grads[key] = grad.double().norm()
        else:
            zero.norm_for_param_grads.pop(key, None)
            target = self._buffer(zero, key, target)
        self._so_far[key] = target.copy_(grad.to(target.dtype), non_blocking=True)
        zero.clear_grad_attribute(param)

    def complete(self, zero: Any) -> None:
        """Gives a total and a norm to each parameter that the last backward() did not reach."""
        from deepspeed.accelerator import get_accelerator

        missing = zero.grad_position.keys() - zero.norm_for_param_grads.keys()
        if missing:
            get_accelerator().synchronize()
        for key in missing:
            total = self._total(zero, key)
            if key in self._so_far:
                self._so_far[key] = total.copy_(self._so_far[key])
                zero.norm_for_param_grads[key] = total.double().norm()
            else:
                zero.norm_for_param_grads[key] = total.zero_().new_zeros(())

    def finish(self, zero: Any) -> None:
        from deepspeed.accelerator import get_accelerator

        get_accelerator().synchronize()  # The last copies may still be on their way.
        self.complete(zero)
        self._so_far.clear()
        norms = map(float, zero.norm_for_param_grads.values())
        zero.local_overflow = not torch.tensor(sum(norms), device="cpu").isfinite().item()


def _sums_of(zero: Any) -> _OffloadedSums | None:
    if not zero.cpu_offload or getattr(zero, "zenflow", False):
        return None
    return vars(zero).setdefault("_deepwheel_sums", _OffloadedSums())  # type: ignore[no-any-return]


def sum_on_the_host(module: Any) -> None:
    """Counts each backward() once under offload, whichever parameters it reaches.

    Stock decides by the number of the batch whether a gradient starts a sum, adds to it or ends it.
    """
    kind = module.DeepSpeedZeroOptimizer

    @wrap(kind, "copy_grads_in_partition")
    def _add(original: Function, zero: Any, param: Tensor, *args: Any) -> None:
        if sums := _sums_of(zero):
            sums.add(zero, param)
        else:
            original(zero, param, *args)

    @wrap(kind, "independent_gradient_partition_epilogue")
    def _end(original: Function, zero: Any) -> None:
        original(zero)
        if is_boundary(zero) and (sums := _sums_of(zero)):
            sums.complete(zero)  # so that safe_get_full_grad() sees them

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if sums := _sums_of(zero):
            sums.finish(zero)
        return original(zero, *args, **kwargs)

    if hasattr(kind, "_use_compact_grad_partition_buffer"):

        @wrap(kind, "_use_compact_grad_partition_buffer")
        def _second_sum(original: Function, zero: Any, group: int) -> Any:
            return not _sums_of(zero) and original(zero, group)


def keep_the_sums(module: Any) -> None:
    """Keeps the sums of the gradients until the step, with no offload.

    Stock starts them again after a boundary, and at first even after every batch.
    """
    kind = module.DeepSpeedZeroOptimizer

    @wrap(kind, "independent_gradient_partition_epilogue")
    def _end(original: Function, zero: Any) -> None:
        if zero.cpu_offload:
            original(zero)
            return
        flatten = zero.get_flat_partition
        sums: dict[int, list[Tensor]] = {}

        def noting_sums(*args: Any, **kwargs: Any) -> Any:
            sums.update((i, each) for i, each in zero.all_grad_tensors.items() if each is not None)
            return flatten(*args, **kwargs)

        for index, each in zero.all_grad_tensors.items():
            if each is not None:
                zero.averaged_gradients[index] = []  # Not None, which would mean a new sum.
        with overridden(zero, get_flat_partition=noting_sums):
            original(zero)
        zero.all_grad_tensors.update(sums)
        zero.zero_grad()  # What is left in grad_accum is now in the sums.

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        for index, sums in zero.all_grad_tensors.items():
            if sums is not None and not zero.averaged_gradients.get(index):  # no boundary was seen
                zero.averaged_gradients[index] = zero.get_flat_partition(
                    zero.params_in_partition[index],
                    zero.first_offset[index],
                    zero.partition_size[index],
                    dtype=zero.gradient_accumulation_dtype,
                    device=module.get_accelerator().current_device_name(),
                    param_group_idx=index,
                    return_tensor_list=True,
                )
            zero.all_grad_tensors[index] = None
        return original(zero, *args, **kwargs)


def reduce_in_place(module: Any) -> None:
    """Makes ZeRO-1 reduce the float32 sums that it steps with. Stock reduces a copy of them."""
    kind = module.DeepSpeedZeroOptimizer

    @wrap(kind, "get_gradient_for_reduction")
    def _get(original: Function, zero: Any, param: Any) -> Any:
        grad = original(zero, param)
        if zero.use_grad_accum_attribute and is_boundary(zero):
            param.grad_accum = grad
        return grad

    @wrap(kind, "reduce_ready_partitions_and_remove_grads")
    def _reduce(original: Function, zero: Any, param: Any, *args: Any) -> Any:
        if zero.use_grad_accum_attribute and param.grad is not None:  # under overlap_comm
            grad, param.grad = param.grad.to(zero.gradient_accumulation_dtype), None
            param.grad_accum = grad if param.grad_accum is None else param.grad_accum.add_(grad)
        return original(zero, param, *args)


def drop_reduced(module: Any) -> None:
    """Drops ZeRO-1's float32 gradients once they are in the step's sums."""

    @wrap(module.DeepSpeedZeroOptimizer, "independent_gradient_partition_epilogue")
    def _(original: Function, zero: Any) -> None:
        original(zero)
        has_own_sums = getattr(zero, "_use_compact_grad_partition_buffer", lambda index: False)
        for index, group in enumerate(zero.bit16_groups if zero.use_grad_accum_attribute else ()):
            if zero.cpu_offload or has_own_sums(index):
                zero.free_grad_in_param_list(group)


def detach_flat_weights(module: Any) -> None:
    """Keeps autograd out of the buffer that holds the weights, into which the ranks gather."""

    @wrap(module.DeepSpeedZeroOptimizer, "flatten_dense_tensors_aligned")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs).detach()


def split_by_dtype(module: Any) -> None:
    """Lets ranks on the CPU reduce scattered gradients. Stock looks for a GPU's type names."""

    def split(tensors: list[Tensor]) -> list[list[Tensor]]:
        dtypes = dict.fromkeys(each.dtype for each in tensors)
        return [[each for each in tensors if each.dtype == dtype] for dtype in dtypes]

    replace(module, split_half_float_double=split)
