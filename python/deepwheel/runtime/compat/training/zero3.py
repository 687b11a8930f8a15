"""Fixes for how ZeRO-3 collects the gradients of a step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..patching import Function, overridden, wrap
from .boundary import is_boundary


def sum_of(zero: Any, param: Any) -> Tensor:
    """Returns this rank's share of the sum of a parameter's gradients."""
    sums = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
    return sums[param.ds_id]  # type: ignore[no-any-return]


def _reached(zero: Any) -> dict[int, bool]:
    """Returns, by the id of each parameter that has a sum, whether that sum has been offloaded."""
    return vars(zero).setdefault("_deepwheel_reached", {})  # type: ignore[no-any-return]


def _complete(zero: Any, device: str) -> None:
    """Gives a sum to each parameter that got no gradient, and offloads those that still wait."""
    reached = _reached(zero)
    params = [each for group in zero.fp16_groups for each in group]
    for param in (each for each in params if each.ds_id not in reached):
        sum_of(zero, param).zero_()
        reached[param.ds_id] = False
    if not zero.offload_optimizer:
        return
    flag = zero.is_gradient_accumulation_boundary
    with overridden(
        zero, is_gradient_accumulation_boundary=(lambda: True) if callable(flag) else True
    ):
        for param in (each for each in params if not reached[each.ds_id]):
            # Adding zeros takes the sum down the usual path, which ends by releasing the gradient.
            param.grad = torch.zeros_like(param)
            zero.partition_grads([param], [torch.zeros_like(sum_of(zero, param), device=device)])


def sum_by_parameter(module: Any) -> None:
    """Counts each backward() once, whichever parameters it reaches.

    Stock decides by the number of the batch whether a gradient starts a sum, adds to it or ends it.
    """
    kind, accelerator = module.DeepSpeedZeroOptimizer_Stage3, module.get_accelerator

    @wrap(kind, "partition_grads")
    def _add(original: Function, zero: Any, params: list[Any], grads: list[Tensor]) -> Any:
        reached, buffers = _reached(zero), []
        is_new = [each.ds_id not in reached for each in params]
        reached.update(dict.fromkeys((each.ds_id for each in params), is_boundary(zero)))
        for starts in dict.fromkeys(is_new):
            chosen = [index for index, each in enumerate(is_new) if each == starts]
            with overridden(zero, micro_step_id=0 if starts else 1):
                buffers += original(zero, [params[i] for i in chosen], [grads[i] for i in chosen])
        return buffers

    def complete(zero: Any) -> None:
        with accelerator().stream(zero.reduce_and_partition_stream):
            _complete(zero, accelerator().current_device_name())
        accelerator().synchronize()

    @wrap(kind, "_pre_step")
    def _step(original: Function, zero: Any) -> None:
        reached = _reached(zero)
        is_whole = len(reached) == sum(map(len, zero.fp16_groups))
        is_plain = type(zero).partition_grads is kind.partition_grads and reached
        if is_plain and not (is_whole and (all(reached.values()) or not zero.offload_optimizer)):
            if zero.swap_optimizer:
                zero.optimizer_swapper.pre_backward()
            complete(zero)
            if zero.swap_optimizer:
                zero.optimizer_swapper.post_backward()
        reached.clear()
        original(zero)
