"""Saves and loads the parameters that stage 3 keeps on disk, where stock mishandles them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..patching import Function, swapped, wrap

_FRAGMENTS = "frozen_param_fragments"


def _is_on_disk(parameter: Any) -> bool:
    return getattr(getattr(parameter, "ds_tensor", None), "final_location", None) == "nvme"


@contextmanager
def _in_memory(parameter: Any) -> Iterator[Tensor]:
    swapper = parameter.nvme_swapper
    swapper.synchronize_reads()
    if is_absent := parameter.ds_tensor.status.name == "NOT_AVAILABLE":
        swapper.swap_in([parameter], async_op=False)
    try:
        yield parameter.ds_tensor.data
    finally:
        if is_absent:
            swapper.remove_partition_and_release_buffers([parameter])


def keep_frozen_weights(module: Any) -> None:
    """Puts frozen parameters that are on disk in checkpoints. Stock saves their placeholders."""

    @wrap(module.DeepSpeedEngine, "_get_param_fragment_func")
    def _(original: Function, engine: Any, parameter: Any) -> Any:
        if not _is_on_disk(parameter):
            return original(engine, parameter)
        with _in_memory(parameter):
            return original(engine, parameter).clone()

    @wrap(module.DeepSpeedEngine, "load_module_state_dict")
    def _(original: Function, engine: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        fragments = dict(checkpoint.get(_FRAGMENTS) or {})
        for name, each in engine.module.named_parameters():
            if name in fragments and _is_on_disk(each):
                if fragments[name].shape == (each.partition_numel(),):
                    with _in_memory(each) as values:
                        values.copy_(fragments[name])
                        each.nvme_swapper.swap_out_and_release([each])
                fragments[name] = each.ds_tensor  # Stock then copies it onto itself.
                checkpoint = {**checkpoint, _FRAGMENTS: fragments}
        return original(engine, checkpoint, *args, **kwargs)


def copy_out_of_swap_buffers(module: Any) -> None:
    """Makes stage 3 copy each weight that it gathers from disk for a 16-bit export.

    On a CPU, stock keeps a view of the swap buffer, which the next weight overwrites.
    """

    @wrap(module.DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        zero = module.deepspeed.zero
        gather = zero.GatheredParameters

        @contextmanager
        def gather_copies(parameters: list[Any], **options: Any) -> Iterator[None]:
            with gather(parameters, **options):
                for each in parameters:
                    if each.is_cpu and _is_on_disk(each):
                        each.data = each.data.clone()
                yield

        with swapped(zero, "GatheredParameters", gather_copies):
            return original(*args, **kwargs)


def read_each_once(module: Any) -> None:
    """Lets a prefetch from disk name a parameter twice, as it does for one that is used again."""

    @wrap(module.AsyncPartitionedParameterSwapper, "swap_in")
    def _(original: Function, swapper: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        return original(swapper, list(dict.fromkeys(params)), *args, **kwargs)
