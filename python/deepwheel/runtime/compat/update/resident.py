"""Replaces ZeRO-3's hooks on a single rank whose weights are not offloaded.

Each partition is then its whole weight, and already where it is needed. Stock would still fetch and
release it four times a step, which takes longer than the update of a small model.
"""

from __future__ import annotations

from typing import Any

import torch

from ..patching import Function, wrap

_GATHER = "_deepwheel_gather"


def _is_whole(param: Any, device: torch.device) -> bool:
    part = getattr(param, "ds_tensor", None)
    return (
        part is not None
        and type(param).__name__ == "Parameter"
        and (part.device, part.dtype, part.numel()) == (device, param.dtype, param.ds_numel)
        and not hasattr(part, "ds_quant_scale")
    )


def keep_gathered(zero: Any) -> None:
    """Gathers all weights, as views, when one is needed. A step or an evaluation releases them."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    offload, model = zero.parameter_offload, zero.module
    device, params = torch.device(get_accelerator().current_device_name()), [*model.parameters()]
    if zero.offload_param or not all(_is_whole(each, device) for each in params):
        return
    absent, present = ZeroParamStatus.NOT_AVAILABLE, ZeroParamStatus.AVAILABLE

    def gather() -> None:
        for param in (each for each in params if each.ds_status is absent):
            param.data, param.ds_status = param.ds_tensor.data.view(param.ds_shape), present

    def before_layer(layer: torch.nn.Module, inputs: object) -> None:
        own = layer._parameters.values()
        if any(getattr(each, "ds_status", None) is absent for each in own):
            gather()

    def after_model(layer: torch.nn.Module, inputs: object, output: object) -> None:
        if not torch.is_grad_enabled():
            offload.partition_all_parameters()

    for hook in (*offload.forward_hooks, *offload.backward_hooks):
        hook.remove()
    # In ZeRO's own list, so that code which takes its hooks away for a while takes these.
    offload.backward_hooks[:] = []
    offload.forward_hooks[:] = [
        model.register_forward_pre_hook(lambda layer, inputs: gather()),
        *(each.register_forward_pre_hook(before_layer) for each in model.modules()),
        model.register_forward_hook(after_model),
    ]
    setattr(zero, _GATHER, gather)


def gather_for_backward(kind: Any) -> None:
    """Brings back weights that GatheredParameters or an evaluation has released since forward()."""

    def before(original: Function, zero: Any, *args: Any, **kwargs: Any) -> Any:
        if gather := vars(zero).get(_GATHER):
            gather()
        return original(zero, *args, **kwargs)

    for name in ("backward", "backward_prologue"):
        if name in vars(kind):
            wrap(kind, name)(before)
