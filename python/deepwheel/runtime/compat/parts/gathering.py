"""Fixes the gathering of ZeRO-3's parameters, and edits to them while they are gathered."""

from __future__ import annotations

from typing import Any

import torch

from ..patching import Function, wrap


def wait_for_each(module: Any) -> None:
    """Gathers parameters together only where that is safe."""

    @wrap(module.Init, "_allgather_params_coalesced")
    def gather(original: Function, self: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
        batches: dict[object, list[Any]] = {}
        for each in parameters:
            # DeepSpeed waits only for a batch's last transfer, and only nccl keeps them in order.
            in_order = torch.distributed.get_backend(each.ds_process_group) == "nccl"
            together = in_order or torch.distributed.get_world_size(each.ds_process_group) == 1
            batches.setdefault(each.ds_tensor.dtype if together else id(each), []).append(each)
        for batch in batches.values():
            original(self, batch, *args, **kwargs)


def _is_optimized(parameter: Any) -> bool:
    optimizer = getattr(parameter, "_z3_optimizer", None)
    groups = getattr(optimizer, "fp16_groups", ())
    return parameter.requires_grad and any(parameter is each for group in groups for each in group)


def keep_edits(module: Any) -> None:
    """Carries an edit under `GatheredParameters` over to the optimizer's master weights."""

    @wrap(module.GatheredParameters, "__exit__")
    def leave(original: Function, self: Any, *error: Any) -> Any:
        if self.enabled and self.src_rank is not None and not any(error):
            for each in filter(_is_optimized, self.params):
                sources = getattr(self, "src_rank_by_group", {})
                source = sources.get(id(each.ds_process_group), self.src_rank)
                module.dist.broadcast(each.data, source, group=each.ds_process_group)
                master = each._z3_optimizer.get_full_hp_param(each).to(each.device)
                # An element that was not edited keeps the bits that 16-bit weights lack.
                edited = master.to(each.dtype) != each.data
                if edited.any():
                    each._z3_optimizer.set_full_hp_param(master.where(~edited, each.data), each)
        return original(self, *error)
