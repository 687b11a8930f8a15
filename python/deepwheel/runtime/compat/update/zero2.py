"""Connects the two passes to ZeRO-1 and 2, whose own step() still decides what to do."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from ..patching import Function, overridden, wrap
from .plan import plan_of
from .step import scale_of, stepping
from .sums import (
    add_gradient,
    have_overflowed,
    host_zeros,
    is_alone,
    lend_gradient,
    part_of,
    sums_of,
)
from .weights import InMemory, Staging, share_if_equal

# Stock's staging for gradients and weights, which later releases have.
_SPARE_TENSORS = ("temp_grad_buffer_for_cpu_offload", "temp_grad_buffer_for_gpu_offload")
_WEIGHT_BUFFERS = "param_buffer_of_bit16_for_cpu_offload_groups"


def _total(zero: Any, key: int) -> Tensor:
    group, _, start, size = zero.grad_position[key]
    return zero.single_partition_of_fp32_groups[group].grad.narrow(0, start, size)  # type: ignore[no-any-return]


def _take(add: Function, zero: Any, param: Tensor) -> None:
    key = zero.get_param_id(param)
    _, skipped, _, size = zero.grad_position[key]
    grad = zero.get_param_gradient_attribute(param)
    add(zero, key, _total(zero, key), part_of(grad, skipped, size))
    zero.clear_grad_attribute(param)


def _complete(zero: Any) -> None:
    missing = zero.grad_position.keys() - zero.norm_for_param_grads.keys()
    sums_of(zero).complete(zero, ((key, _total(zero, key)) for key in missing))


def _sum_on_the_host(kind: Any, applies: Function) -> None:
    @wrap(kind, "copy_grads_in_partition")
    def _add(original: Function, zero: Any, param: Tensor, *args: Any) -> None:
        if applies(zero):
            _take(add_gradient, zero, param)
        else:
            original(zero, param, *args)

    @wrap(kind, "independent_gradient_partition_epilogue")
    def _end(original: Function, zero: Any) -> None:
        original(zero)
        if applies(zero):
            _complete(zero)  # so that safe_get_full_grad() sees every sum

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if applies(zero):
            _complete(zero)
            zero.local_overflow = have_overflowed(zero)
        return original(zero, *args, **kwargs)

    if hasattr(kind, "_use_compact_grad_partition_buffer"):

        @wrap(kind, "_use_compact_grad_partition_buffer")
        def _second_sum(original: Function, zero: Any, group: int) -> Any:
            return not applies(zero) and original(zero, group)


def sum_for_any_optimizer(module: Any) -> None:
    """Counts each backward() once under offload, whichever parameters it reaches.

    Stock decides by the number of the batch whether a gradient starts a sum, adds to it or ends it.
    """

    def applies(zero: Any) -> bool:
        return zero.cpu_offload and not plan_of(zero) and not getattr(zero, "zenflow", False)

    _sum_on_the_host(module.DeepSpeedZeroOptimizer, applies)


def _allocate(zero: Any, is_locked: bool) -> None:
    for tensor in (*map(vars(zero).get, _SPARE_TENSORS), *vars(zero).get(_WEIGHT_BUFFERS, ())):
        if tensor is not None:
            tensor.data = tensor.new_empty(0)
    zero._deepwheel_is_alone = is_alone(zero)
    zero.parallel_partitioned_bit16_groups = [
        zero.get_data_parallel_partitions(flat, index)
        for index, flat in enumerate(zero.bit16_groups_flat)
    ]
    for master, weights in zip(zero.single_partition_of_fp32_groups, zero.bit16_groups_flat):
        if zero._deepwheel_is_alone:
            share_if_equal(master, weights)
        lend_gradient(master, host_zeros(len(master), zero.gradient_accumulation_dtype, is_locked))
    zero._deepwheel_staging = Staging(is_locked)
    if zero._deepwheel_is_alone:
        zero.reduce_bucket_size = 1


def _step_in_one_pass(step: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
    from deepspeed import comm

    own_masters, scale = zero.single_partition_of_fp32_groups, 1.0
    masters, stock_reset = list(own_masters), zero.reset_cpu_buffers
    stock_unscale, stock_step = zero.unscale_and_clip_grads, zero._optimizer_step
    weights = [
        partitions[comm.get_rank(group=ranks)].data
        for partitions, ranks in zip(
            zero.parallel_partitioned_bit16_groups, zero.real_dp_process_group
        )
    ]

    def note_scale(grads: object, norm: object) -> None:
        nonlocal scale
        scale = scale_of(lambda probe: stock_unscale([probe], norm))

    def step_group(index: int) -> None:
        place = InMemory(weights[index], zero._deepwheel_staging)
        with stepping(zero.optimizer, masters[index].grad, scale, place):
            stock_step(index)
        # Stock goes on to copy the master into the weights. torch skips a copy onto itself.
        masters[index] = weights[index]

    def end() -> None:
        stock_reset()  # Some releases would clear the masters' gradients here.
        masters[:] = own_masters

    ours = {"unscale_and_clip_grads": note_scale, "_optimizer_step": step_group}
    with ExitStack() as changes:
        changes.callback(zero._deepwheel_staging.wait)
        changes.enter_context(overridden(zero, **ours, **{_WEIGHT_BUFFERS: weights}))
        changes.enter_context(overridden(zero, reset_cpu_buffers=end))
        changes.enter_context(overridden(zero, single_partition_of_fp32_groups=masters))
        return step(zero, *args, **kwargs)


def connect(module: Any) -> None:
    kind = module.DeepSpeedZeroOptimizer

    @wrap(kind, "initialize_optimizer_states")
    def _start(original: Function, zero: Any) -> None:
        if plan := plan_of(zero):
            _allocate(zero, plan.locks_memory)
        else:
            original(zero)

    @wrap(kind, "get_data_parallel_partitions")
    def _split(original: Function, zero: Any, flat: Tensor, index: int) -> Any:
        """Until _allocate(), gives the host a copy. Stock would clone the master on the GPU."""
        partitions = original(zero, flat, index)
        if plan_of(zero) and "_deepwheel_is_alone" not in vars(zero):
            rank = module.dist.get_rank(group=zero.real_dp_process_group[index])
            partitions[rank] = partitions[rank].detach().cpu()
        return partitions

    @wrap(kind, "reduce_independent_p_g_buckets_and_remove_grads")
    def _skip_bucket(original: Function, zero: Any, param: Tensor, *args: Any) -> None:
        if not vars(zero).get("_deepwheel_is_alone"):
            original(zero, param, *args)
            return
        has_gradient = param.numel() and zero.get_param_gradient_attribute(param) is not None
        if has_gradient and getattr(param, "ds_grad_is_ready", True):
            _take(sums_of(zero).add_beside, zero, param)

    @wrap(kind, "step")
    def _step(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if plan_of(zero):
            return _step_in_one_pass(original, zero, *args, **kwargs)
        return original(zero, *args, **kwargs)

    _sum_on_the_host(kind, plan_of)
