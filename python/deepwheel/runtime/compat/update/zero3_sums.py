"""Connects the first pass to ZeRO-3, whose buffer of gradients holds the only copy of the sums."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...native.files import locked
from ..patching import Function, overridden, wrap
from ..training.zero3 import sum_of
from .plan import plan_of
from .sums import add_gradient, have_overflowed, measure, part_of, sums_of

_READERS = ("get_fp32_grad_for_param", "get_local_fp32_grad_for_param")
_WRITERS = ("set_fp32_grad_for_param", "set_local_grad_for_param")


def _params(zero: Any) -> Iterator[Any]:
    return (each for group in zero.fp16_groups for each in group)


def flat_sums(zero: Any, index: int) -> Tensor:
    """Returns the sums of a sub-group, which lie side by side in ZeRO's buffer."""
    size = zero.fp16_partitioned_groups_flat_numel[index]
    return sum_of(zero, zero.fp16_groups[index][0]).as_strided((size,), (1,))


def lock(zero: Any) -> None:
    """Moves the sums, which are all zero as yet, into locked memory."""
    by_dtype = vars(zero).get("grad_partitions_flat_buffers")
    for buffer in by_dtype.values() if by_dtype else [zero.grad_partitions_flat_buffer]:
        buffer.data = locked.zeros(len(buffer), buffer.dtype)
        for each in (sum_of(zero, param) for param in _params(zero)):
            if each.dtype == buffer.dtype:
                each.data = buffer.narrow(0, each.storage_offset(), len(each))


def _take(add: Function, zero: Any, param: Any, grad: Tensor) -> None:
    total = sum_of(zero, param)
    # A rank's share of the last values may be shorter than its partition, or empty.
    count = min(len(total), grad.numel())
    add(zero, zero.get_param_id(param), part_of(total, 0, count), part_of(grad, 0, count))
    param.grad = None


def complete(zero: Any) -> None:
    keyed = ((zero.get_param_id(each), sum_of(zero, each)) for each in _params(zero))
    missing = [pair for pair in keyed if pair[0] not in zero.norm_for_param_grads]
    sums_of(zero).complete(zero, missing)


def take_gradients(kind: Any) -> None:
    @wrap(kind, "reduce_independent_p_g_buckets_and_remove_grads")
    def _skip_bucket(original: Function, zero: Any, param: Any, *args: Any) -> None:
        if not vars(zero).get("_deepwheel_is_alone"):
            original(zero, param, *args)
        elif param.grad is not None and getattr(param, "ds_grad_is_ready", True):
            _take(sums_of(zero).add_beside, zero, param, param.grad)

    @wrap(kind, "partition_grads")
    def _add(original: Function, zero: Any, params: list[Any], grads: list[Tensor]) -> Any:
        if not plan_of(zero):
            return original(zero, params, grads)
        for param, grad in zip(params, grads):
            if param.grad is not None and param.grad.is_cuda:
                param.grad.record_stream(torch.cuda.current_stream())
            _take(add_gradient, zero, param, grad)
        return []

    @wrap(kind, "zero_grad")
    def _clear(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        original(zero, *args, **kwargs)
        if plan_of(zero):
            sums_of(zero).wait()
            zero.reset_cpu_buffers()

    @wrap(kind, "has_overflow")
    def _overflow(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if not plan_of(zero):
            return original(zero, *args, **kwargs)
        # The norms have seen every value, so stock need only look at one that stands for them.
        sample = torch.tensor([torch.inf if have_overflowed(zero) else 0.0], device="cpu")
        flat = {"grad_partitions_flat_buffer": sample, "grad_partitions_flat_buffers": {0: sample}}
        with overridden(zero, **flat):
            return original(zero, *args, **kwargs)

    if hasattr(kind, "_fill_missing_grad_partitions"):

        @wrap(kind, "_fill_missing_grad_partitions")
        def _fill(original: Function, zero: Any) -> None:
            if not plan_of(zero):
                original(zero)


@contextmanager
def _as_without_offload(zero: Any) -> Iterator[None]:
    """Lets stock's accessors reach the sums, as they do when those are on the accelerator."""
    complete(zero)
    with overridden(zero, offload_optimizer=False, swap_optimizer=False):
        yield


def expose_gradients(kind: Any) -> None:
    def read(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_without_offload(zero) if plan_of(zero) else ExitStack():
            return original(zero, *args, **kwargs)

    def write(original: Function, zero: Any, value: Any, param: Any) -> None:
        read(original, zero, value, param)
        if plan_of(zero) and param.requires_grad:
            measure(zero, zero.get_param_id(param), sum_of(zero, param))

    def write_many(original: Function, zero: Any, update_func: Any, param_list: Any) -> None:
        read(original, zero, update_func, param_list := list(param_list))
        for param in (each for each in param_list if each.requires_grad and plan_of(zero)):
            measure(zero, zero.get_param_id(param), sum_of(zero, param))

    def read_all(original: Function, zero: Any) -> Any:
        if not plan_of(zero):
            return original(zero)
        sums = ([sum_of(zero, each) for each in group] for group in zero.fp16_groups)
        with overridden(zero, averaged_gradients=dict(enumerate(sums))):
            return read(original, zero)

    wrappers: dict[str, Function] = {
        **dict.fromkeys(_READERS, read),
        **dict.fromkeys(_WRITERS, write),
        "update_fp32_grad_for_param_vectorized": write_many,
        "get_fp32_grad_partitions": read_all,
    }
    for name in filter(partial(hasattr, kind), wrappers):
        wrap(kind, name)(wrappers[name])
