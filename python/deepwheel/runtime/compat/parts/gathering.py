"""Fixes the gathering of ZeRO-3's parameters, and edits to them while they are gathered."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.graph import increment_version

from ..offload.parameters import read_partition
from ..patching import Function, overridden, wrap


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


def fetch_by_dtype(module: Any) -> None:
    """Fetches parameters of different dtypes in separate transfers."""

    def gather(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = list(parameters)
        dtypes = sorted({each.dtype for each in parameters}, key=str)
        if len(dtypes) == 1 or module.dist.get_world_size(parameters[0].ds_process_group) == 1:
            return original(parameters, *args, **kwargs)
        batches = ([each for each in parameters if each.dtype == dtype] for dtype in dtypes)
        return module.MultipleAllGatherHandles(
            [original(each, *args, **kwargs) for each in batches]
        )

    @wrap(module.Init, "_convert_to_deepspeed_param")
    def convert(original: Function, self: Any, parameter: Any) -> None:
        original(self, parameter)
        wrap(parameter, "all_gather_coalesced")(gather)


def _own_values(parameter: Any) -> torch.Tensor:
    """Returns this rank's partition of a parameter, without its padding."""
    start = parameter.partition_numel() * torch.distributed.get_rank(parameter.ds_process_group)
    return read_partition(parameter)[: max(parameter.ds_numel - start, 0)]


def keep_edits(module: Any) -> None:
    """Raises the version of each edited parameter, from which the engine renews its master.

    The others keep their version, since autograd may have saved them for `backward()`.
    """

    @wrap(module.GatheredParameters, "__enter__")
    def enter(original: Function, self: Any) -> Any:
        editable = self.params if self.enabled and self.src_rank is not None else ()
        self._as_found = [
            (each, _own_values(each).clone())
            for each in editable
            if each.requires_grad and hasattr(each, "_z3_optimizer")
        ]
        return original(self)

    @wrap(module.GatheredParameters, "__exit__")
    def leave(original: Function, self: Any, *error: Any) -> Any:
        result = original(self, *error)
        for each, before in vars(self).pop("_as_found", ()):
            if not torch.equal(_own_values(each).to(before.device), before):
                increment_version(each)
        return result


def allow_nesting(module: Any) -> None:
    """Keeps a parameter gathered until the outermost `GatheredParameters` that names it ends."""

    @wrap(module.GatheredParameters, "__enter__")
    def enter(original: Function, self: Any) -> Any:
        result = original(self)
        for each in self.params if self.enabled else ():
            each._deepwheel_depth = getattr(each, "_deepwheel_depth", 0) + 1
        return result

    @wrap(module.GatheredParameters, "__exit__")
    def leave(original: Function, self: Any, *error: Any) -> Any:
        released = []
        for each in self.params if self.enabled else ():
            each._deepwheel_depth = getattr(each, "_deepwheel_depth", 1) - 1
            if each._deepwheel_depth <= 0:
                released.append(each)
                if vars(each).pop("_deepwheel_edited", False) and self.src_rank is None:
                    each.partition(has_been_updated=True)
                    increment_version(each)
            elif self.src_rank is not None:
                sources = getattr(self, "src_rank_by_group", {})
                source = sources.get(id(each.ds_process_group), self.src_rank)
                module.dist.broadcast(each.data, source, group=each.ds_process_group)
                each._deepwheel_edited = True
        with overridden(self, params=released, enabled=bool(released)):
            return original(self, *error)
