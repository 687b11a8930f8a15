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


def _subgroup_of(parameter: Any) -> int | None:
    groups = getattr(getattr(parameter, "_z3_optimizer", None), "fp16_groups", ())
    for index, group in enumerate(groups if parameter.requires_grad else ()):
        if any(parameter is each for each in group):
            return index
    return None


def _merged(master: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Returns the weights, with the master's further bits wherever they were not edited."""
    weights = weights.to(master.device)
    return master.where(master.to(weights.dtype) == weights, weights)


def keep_edits(module: Any) -> None:
    """Carries an edit under `GatheredParameters` over to the optimizer's master weights."""
    if hasattr(module, "DeepSpeedZeroOptimizer_Stage3"):
        wrap(module.DeepSpeedZeroOptimizer_Stage3, "_optimizer_step")(_step_on_edits)
        return

    @wrap(module.GatheredParameters, "__exit__")
    def leave(original: Function, self: Any, *error: Any) -> Any:
        may_be_edited = self.enabled and self.src_rank is not None and not any(error)
        for each in self.params if may_be_edited else ():
            if (subgroup := _subgroup_of(each)) is None:
                continue
            optimizer = each._z3_optimizer
            if optimizer._swappable_optimizer_subgroup(subgroup):
                # Only a step can read these masters without disturbing the swapper.
                vars(optimizer).setdefault("_edited_subgroups", set()).add(subgroup)
                continue
            sources = getattr(self, "src_rank_by_group", {})
            source = sources.get(id(each.ds_process_group), self.src_rank)
            module.dist.broadcast(each.data, source, group=each.ds_process_group)
            optimizer.set_full_hp_param(_merged(optimizer.get_full_hp_param(each), each.data), each)
        return original(self, *error)


def _step_on_edits(original: Function, self: Any, subgroup: int, *args: Any, **kwargs: Any) -> Any:
    if subgroup in getattr(self, "_edited_subgroups", ()):
        self._edited_subgroups.remove(subgroup)
        weights = self.fp16_partitioned_groups_flat[subgroup]
        if weights is None:
            size = self.fp16_partitioned_groups_flat_numel[subgroup]
            weights = torch.empty(size, dtype=self.dtype, device="cpu")
            self._swap_in_sub_group_to_flat_buffer(weights, subgroup)
        master = self.fp32_partitioned_groups_flat[subgroup].data[: weights.numel()]
        master.copy_(_merged(master, weights.detach()))
    return original(self, subgroup, *args, **kwargs)
