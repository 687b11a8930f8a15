"""Fixes for how ZeRO-1 and 2 collect the gradients of a step."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..patching import Function, overridden, replace, wrap
from .boundary import is_boundary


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
