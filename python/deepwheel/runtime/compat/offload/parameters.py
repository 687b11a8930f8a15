"""Fixes for ZeRO-3's parameters on disk, whose values are in memory only while they are in use."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..patching import Function, wrap


def is_on_disk(param: Any) -> bool:
    return getattr(getattr(param, "ds_tensor", None), "final_location", None) == "nvme"


def _swap_in(param: Any) -> bool:
    """Brings a partition into a swap buffer. Returns whether it needed one."""
    status = param.ds_tensor.status.name
    if status == "NOT_AVAILABLE":
        param.nvme_swapper.swap_in([param], async_op=False)
    elif status == "INFLIGHT":
        param.nvme_swapper.synchronize_reads()
    return bool(status == "NOT_AVAILABLE")


def read_partition(param: Any) -> Tensor:
    """Returns this rank's partition of a parameter, from memory or from disk."""
    values: Tensor = param.ds_tensor.detach()
    if is_on_disk(param):
        took_buffer = _swap_in(param)
        values = param.ds_tensor.detach().clone()
        if took_buffer:
            param.nvme_swapper.remove_partition_and_release_buffers([param])
    return values


def copy_out_of_buffers(module: Any) -> None:
    """Gives a parameter memory of its own when one rank on the CPU fetches it from disk.

    Stock makes it a view of the swap buffer, which autograd keeps while later reads reuse it.
    """

    def own(params: list[Any]) -> None:
        for param in params:
            if is_on_disk(param) and param.data_ptr() == param.ds_tensor.data_ptr():
                param.data = param.data.clone()

    @wrap(module.NoGatherHandle, "__init__")
    def _one(original: Function, handle: object, param: Any) -> None:
        original(handle, param)
        own([param])

    @wrap(module.NoGatherCoalescedHandle, "__init__")
    def _several(original: Function, handle: object, params: list[Any]) -> None:
        original(handle, params)
        own(params)


def fetch_once(module: Any) -> None:
    """Reads a parameter once when the prefetcher asks for it twice, for forward and backward."""

    @wrap(module.AsyncPartitionedParameterSwapper, "swap_in")
    def _(original: Function, swapper: Any, params: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        return original(swapper, list(dict.fromkeys(params)), *args, **kwargs)


def finish_reads(module: Any) -> None:
    """Waits for a read before its buffer is released. It would land in another parameter's."""

    @wrap(module.AsyncPartitionedParameterSwapper, "remove_partition_and_release_buffers")
    def _(original: Function, swapper: Any, params: list[Any]) -> None:
        if any(each.ds_tensor.status.name == "INFLIGHT" for each in params):
            swapper.synchronize_reads()
        original(swapper, params)


def save_frozen(module: Any) -> None:
    """Saves and loads the frozen parameters that are on disk. Stock saves placeholders."""

    @wrap(module.DeepSpeedEngine, "_get_param_fragment_func")
    def _save(original: Function, engine: Any, param: Any) -> Any:
        return read_partition(param) if is_on_disk(param) else original(engine, param)

    @wrap(module.DeepSpeedEngine, "load_module_state_dict")
    def _load(original: Function, engine: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        saved = dict(checkpoint.get(module.FROZEN_PARAM_FRAGMENTS) or {})
        for param, name in engine.param_names.items() if saved else ():
            if name not in saved or not is_on_disk(param):
                continue
            if saved[name].numel() > 1:  # Otherwise it is stock's placeholder.
                _swap_in(param)
                param.ds_tensor.data.copy_(saved[name])
                param.nvme_swapper.swap_out_and_release([param])
            saved[name] = param.ds_tensor.detach()  # Stock then copies it onto itself.
            checkpoint = {**checkpoint, module.FROZEN_PARAM_FRAGMENTS: saved}
        return original(engine, checkpoint, *args, **kwargs)
