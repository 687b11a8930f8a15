"""Fixes for the buckets in which ZeRO reduces gradients while backward() runs.

ZeRO expects one gradient for each parameter, and the same ones in the same order on every rank.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from ..patching import Function, overridden, wrap
from .masters import wrapper_class


def _trained(zero: Any) -> list[Any]:
    return [each for group in vars(zero).get("bit16_groups") or zero.fp16_groups for each in group]


def _end_batch_early(zero: Any) -> None:
    """Adds the gradients so far to the step's sums, as if backward() had ended and begun again."""

    def keep_buckets() -> None:
        zero.grads_in_partition, zero.grads_in_partition_offset = None, 0

    with overridden(zero, _release_ipg_buffers=keep_buckets):
        zero.independent_gradient_partition_epilogue()
    if getattr(zero, "swap_optimizer", False):  # A gradient's file is about to be written again.
        zero.optimizer_swapper.post_backward()


def watch_for_second_gradients(zero: Any) -> None:
    """Empties the buckets before a parameter gets another gradient in the same backward()."""
    owner, taken = weakref.ref(zero), vars(zero).get("_deepwheel_taken", ())

    def watch(param: Any) -> Any:
        key = id(param)

        @unserializable_hook  # type: ignore[untyped-decorator]
        def before_it_accumulates(grad: Tensor | None) -> None:
            if key in taken:
                _end_batch_early(owner())

        return param.register_hook(before_it_accumulates)

    hooks = [watch(each) for each in _trained(zero) if each.requires_grad]
    weakref.finalize(zero, lambda: [each.remove() for each in hooks])


def accept_second_gradient(module: Any) -> None:
    """Lets a parameter get several gradients in one backward(), or an undefined one.

    Reentrant checkpointing gives it one for each segment that uses it.
    """
    kind = wrapper_class(module)

    @wrap(kind, "__init__")
    def _start(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        zero._deepwheel_taken = set()
        original(zero, *args, **kwargs)
        if type(zero) is kind:
            watch_for_second_gradients(zero)

    @wrap(kind, "reduce_independent_p_g_buckets_and_remove_grads")
    def _take(original: Function, zero: Any, param: Any, *args: Any) -> None:
        if param.grad is not None or getattr(param, "grad_accum", None) is not None:
            original(zero, param, *args)
            if getattr(param, "ds_grad_is_ready", True):
                zero._deepwheel_taken.add(id(param))

    @wrap(kind, "independent_gradient_partition_epilogue")
    def _end(original: Function, zero: Any) -> None:
        original(zero)
        zero._deepwheel_taken.clear()


def reduce_the_rest(module: Any) -> None:
    """Reduces the gradients of ZeRO-1 that the last batch did not add to.

    Under overlap_comm, stock reduces a gradient only from the hook that such a batch would run.
    """
    kind = module.DeepSpeedZeroOptimizer

    def in_a_bucket(zero: Any) -> set[int]:
        buckets = getattr(zero, "ipg_buckets", None)
        lists = (
            [each.params for each in buckets.values()] if buckets else [zero.params_in_ipg_bucket]
        )
        return {key for entries in lists for *_, key in entries}

    @wrap(kind, "independent_gradient_partition_epilogue")
    def _(original: Function, zero: Any) -> None:
        if zero.overlap_comm and not zero.partition_gradients:
            waiting = in_a_bucket(zero)
            for index, group in enumerate(zero.bit16_groups):
                for param in group:
                    key = zero.get_param_id(param)
                    is_taken = key in waiting or zero.params_already_reduced[key]
                    if not is_taken and zero.get_param_gradient_attribute(param) is not None:
                        zero.reduce_independent_p_g_buckets_and_remove_grads(param, index)
        original(zero)


def _can_wait(zero: Any) -> bool:
    """Whether to reduce only at the end of backward(), which then costs no overlap."""
    if not hasattr(zero, "bit16_groups"):
        return False
    is_one_bucket = sum(each.numel() for each in zero.bit16_groups_flat) <= zero.reduce_bucket_size
    return is_one_bucket or not (zero.partition_gradients or zero.overlap_comm)


def require_same_gradients(zero: Any, counts: Counter[int]) -> None:
    from deepspeed import comm
    from deepspeed.accelerator import get_accelerator

    # Experts differ from rank to rank, and are reduced in groups of their own.
    params = [each for each in _trained(zero) if getattr(each, "allreduce", True)]
    device = get_accelerator().current_device_name()
    ours = torch.tensor([counts[id(each)] for each in params], dtype=torch.int32, device=device)
    extremes = torch.stack([ours, -ours])
    comm.all_reduce(extremes, op=comm.ReduceOp.MAX, group=zero.dp_process_group)
    if not extremes.sum(0).any():
        return
    if hasattr(zero, "bit16_groups"):
        size = sum(each.numel() for each in zero.bit16_groups_flat)
        remedy = f"Set reduce_bucket_size to at least {size}, or use stage 1 without overlap_comm."
    else:
        remedy = (
            "Pass the class of the module that chooses between them to "
            "deepspeed.utils.set_z3_leaf_modules(), or use stage 1."
        )
    raise RuntimeError(
        "The ranks ran different layers, so ZeRO has averaged gradients that do not belong "
        f"together. The step was not taken. {remedy}"
    )


def line_up_ranks(module: Any) -> None:
    """Reduces every parameter in one order on all ranks, with zeros for a missing gradient.

    That needs all the gradients at once. Where ZeRO must not wait for them, ranks that disagree
    raise an error before the step.
    """
    kind = wrapper_class(module)
    take = kind.reduce_independent_p_g_buckets_and_remove_grads
    kind._deepwheel_waits, kind._deepwheel_counts = False, None

    @wrap(kind, "__init__")
    def _start(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        original(zero, *args, **kwargs)
        if type(zero) is kind and module.dist.get_world_size(group=zero.dp_process_group) > 1:
            zero._deepwheel_waits = _can_wait(zero)
            zero._deepwheel_counts = None if zero._deepwheel_waits else Counter()

    @wrap(kind, "reduce_independent_p_g_buckets_and_remove_grads")
    def _take(original: Function, zero: Any, param: Tensor, *args: Any) -> None:
        if zero._deepwheel_counts is not None:
            zero._deepwheel_counts[id(param)] += 1
        if not zero._deepwheel_waits:
            original(zero, param, *args)

    @wrap(kind, "independent_gradient_partition_epilogue")
    def _end(original: Function, zero: Any) -> None:
        for index, group in enumerate(zero.bit16_groups if zero._deepwheel_waits else ()):
            for param in group:
                if zero.get_param_gradient_attribute(param) is None:
                    param.grad = torch.zeros_like(param)
                    if zero.use_grad_accum_attribute:
                        zero.fill_grad_accum_attribute()
                take(zero, param, index)
        original(zero)

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if (counts := zero._deepwheel_counts) is not None:
            zero._deepwheel_counts = Counter()
            require_same_gradients(zero, counts)
        return original(zero, *args, **kwargs)
