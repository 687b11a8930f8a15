"""Lets ZeRO train a model that has a parameter with no elements."""

from __future__ import annotations

from typing import Any

import torch

from ..patching import Function, wrap


def skip_in_overflow_check(module: Any) -> None:
    """Finds no overflow in an empty gradient."""
    kind = module.DeepSpeedZeroOptimizer

    @wrap(kind, "_has_inf_or_nan")
    def check(original: Function, values: torch.Tensor, *args: Any) -> Any:
        return original(values if values.numel() else values.new_zeros(1), *args)

    kind._has_inf_or_nan = staticmethod(kind._has_inf_or_nan)


def fetch_without_gathering(module: Any) -> None:
    """Gives an empty parameter its shape. ZeRO-3 fetches only if there are elements to gather."""
    status = module.ZeroParamStatus
    is_leaf = getattr(module, "z3_leaf_module", lambda layer: False)

    @wrap(module.PartitionedParameterCoordinator, "fetch_sub_module")
    def fetch(original: Function, self: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        for each in module.iter_params(layer, recurse=is_leaf(layer)):
            if each.ds_numel == 0 and each.ds_status == status.NOT_AVAILABLE:
                device = module.get_accelerator().current_device_name()
                each.data = torch.empty(each.ds_shape, dtype=each.dtype, device=device)
                each.ds_status = status.AVAILABLE
        return original(self, layer, *args, **kwargs)


def keep_shapes(module: Any) -> None:
    """Keeps an empty parameter's shape, which older versions of torch drop when they unflatten."""

    @wrap(module, "_unflatten_dense_tensors")
    def unflatten(original: Function, flat: torch.Tensor, tensors: Any) -> list[torch.Tensor]:
        pairs = zip(original(flat, tensors), tensors)
        return [view if view.numel() else view.view(each.shape) for view, each in pairs]
