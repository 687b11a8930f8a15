"""Fixes the summing and averaging of gradients under less common settings."""

from __future__ import annotations

from typing import Any

from ..patching import Function, wrap


def divide_once(module: Any) -> None:
    """Drops a `gradient_predivide_factor` that is the number of ranks.

    ZeRO-3 always divides by that number before it sums, which is all that this factor asks for.
    """

    @wrap(module.DeepSpeedZeroOptimizer_Stage3, "__init__")
    def create(original: Function, zero: Any, *args: Any, **kwargs: Any) -> None:
        original(zero, *args, **kwargs)
        if zero.gradient_predivide_factor == module.dist.get_world_size(zero.dp_process_group):
            zero.gradient_predivide_factor = 1.0


def empty_reduced_buckets(module: Any) -> None:
    """Starts a bucket from its beginning once it has been reduced."""
    kind = module.DeepSpeedZeroOptimizer_Stage3

    @wrap(kind, f"_{kind.__name__}__reduce_and_partition_ipg_grads")
    def reduce(original: Function, zero: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
        original(zero, dtype, *args, **kwargs)
        zero.ipg_buckets[dtype].elements = 0


def file_large_gradients(module: Any) -> None:
    """Files a gradient that is too large for a bucket under the dtype in which it is sent."""

    @wrap(module.DeepSpeedZeroOptimizer, "reduce_independent_p_g_buckets_and_remove_grads")
    def add(original: Function, zero: Any, param: Any, *args: Any) -> None:
        # For a large gradient this first reduces every bucket, so no other is left waiting.
        original(zero, param, *args)
        waiting = zero.extra_large_param_to_reduce
        if waiting.get(param.dtype) is param:
            waiting[zero.get_param_comm_dtype(param)] = waiting.pop(param.dtype)

    @wrap(module.DeepSpeedZeroOptimizer, "report_ipg_memory_usage")
    def report(original: Function, zero: Any, tag: str, elements: int, dtype: Any = None) -> None:
        original(zero, tag, elements)  # There may be no bucket for the parameter's own dtype.


def give_scalar_norms(module: Any) -> None:
    """Gives a group's norm the same shape on a rank that holds none of the group."""

    @wrap(module.DeepSpeedZeroOptimizer, "get_grad_norm_direct")
    def norm(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs).reshape(())


def _wait_for_reductions(module: Any, zero: Any) -> None:
    accelerator = module.get_accelerator()
    if zero.overlap_comm and not accelerator.is_synchronized_device():
        accelerator.current_stream().wait_stream(zero.reduction_stream)


def wait_for_other_buffer(module: Any) -> None:
    """Lets one buffer's reduction end before the other's starts, and the first is filled again."""

    @wrap(module.DeepSpeedZeroOptimizer, "average_tensor")
    def average(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        _wait_for_reductions(module, zero)
        return original(zero, *args, **kwargs)


def wait_for_same_buffer(module: Any) -> None:
    """Lets a reduction end at once, on releases that go on to fill the very same buffer."""

    @wrap(module.DeepSpeedZeroOptimizer, "reduce_ipg_grads")
    def reduce(original: Function, zero: Any) -> None:
        original(zero)
        if zero.contiguous_gradients:
            _wait_for_reductions(module, zero)


def add_each_gradient_once(module: Any) -> None:
    """Clears a bfloat16 gradient once `immediate_grad_update` has added it to the float32 sum."""

    @wrap(module.BF16_Optimizer, "accumulate_hp_grads_and_remove_lp")
    def add(original: Function, wrapper: Any, param: Any, group: int, index: int) -> None:
        wrapper._update_hp_grad(param, group, index, clear_lp_grads=False)
        if param.grad is not None:
            param.grad.detach().zero_()
