"""Makes accelerate, and so Trainer, see the same CPU ranks as DeepSpeed.

accelerate keeps what it knows of the ranks in two dictionaries, which every PartialState and every
AcceleratorState share. Its versions get them wrong in different ways, so these functions look at
the dictionaries and not at the version.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from ..patching import Function, wrap
from ..startup.ranks import is_alone
from .imports import when_imported

_CPU = torch.device("cpu")


def _deepspeed_is_on_cpu() -> bool:
    from deepspeed.accelerator import get_accelerator

    return bool(get_accelerator().device_name() == "cpu")


def _is_launched_without_gpu() -> bool:
    """Whether a new PartialState would start DeepSpeed's process group, with no GPU to use."""
    return (
        os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        and int(os.environ.get("LOCAL_RANK", -1)) != -1
        and _deepspeed_is_on_cpu()
        and not torch.cuda.is_available()
    )


def _correct(accelerate: Any) -> None:
    """Gives a finished state that uses DeepSpeed on the CPU the process group's rank and size."""
    partial, full = accelerate.PartialState._shared_state, accelerate.AcceleratorState._shared_state
    kind = accelerate.DistributedType.DEEPSPEED
    # accelerate 0.25 keeps the plugin of a Trainer with use_cpu=True, but would not start it.
    if not (partial.get("distributed_type") == kind or full.get("deepspeed_plugin")):
        return
    if "num_processes" not in partial or partial["device"].type != "cpu":
        return
    if not _deepspeed_is_on_cpu():
        return
    right = {"distributed_type": kind, "device": _CPU}  # torch.load() refuses accelerate's cpu:0.
    if partial["backend"] is None and not dist.is_initialized() and not is_alone():
        from deepspeed.comm import init_distributed

        init_distributed()  # mpirun sets no LOCAL_RANK, so accelerate has started nothing.
    if dist.is_initialized() and dist.get_world_size() > partial["num_processes"]:
        right.update(
            backend="gloo",
            num_processes=dist.get_world_size(),
            process_index=dist.get_rank(),
            local_process_index=int(os.environ.get("LOCAL_RANK", dist.get_rank())),
        )
    partial.update(right)
    if full:
        full.update(right)


def _patch(accelerate: Any) -> None:
    @wrap(accelerate.PartialState, "__init__")
    def _(original: Function, state: Any, *args: Any, **kwargs: Any) -> None:
        if not state._shared_state and _is_launched_without_gpu():
            # accelerate 0.25 would pick a GPU without looking for one.
            with sys.modules["accelerate.utils"].patch_environment(accelerate_torch_device="cpu"):
                original(state, *args, **kwargs)
        else:
            original(state, *args, **kwargs)
        _correct(accelerate)

    @wrap(accelerate.AcceleratorState, "__init__")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _correct(accelerate)

    @wrap(accelerate.PartialState, "wait_for_everyone")
    def _(original: Function, state: Any) -> None:
        is_deepspeed = state.distributed_type == accelerate.DistributedType.DEEPSPEED
        if not (is_deepspeed and state.device.type == "cpu"):
            original(state)
        elif dist.is_initialized():
            dist.barrier()  # accelerate would pass device_ids, which name a GPU.

    state = accelerate.PartialState._shared_state
    if state and "num_processes" not in state and _is_launched_without_gpu():
        # A PartialState is importing DeepSpeed from its constructor, too late for the wrapper.
        # Given a backend, it goes on to count the ranks itself.
        state.update(backend=state["backend"] or "gloo", device=_CPU)
    _correct(accelerate)


def count_cpu_ranks(module: ModuleType) -> None:
    """Makes accelerate share the data between DeepSpeed's CPU ranks.

    Without a GPU, recent versions count one process, so that every rank trains on the same rows.
    Old ones ask for a GPU, or leave DeepSpeed out.
    """
    when_imported("accelerate.state", _patch)
