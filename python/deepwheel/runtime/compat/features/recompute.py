"""Runs DeepSpeed's activation checkpointing on torch's, with DeepSpeed's settings.

To offload or partition an argument, stock empties the caller's own tensor, which breaks whatever
uses it next. We keep a copy instead, and the original goes when the caller lets go of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..patching import Function, replace, swapped, wrap


class _Store:
    """Keeps checkpoints' arguments where the settings say, as hooks for autograd."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self.spare: dict[object, list[Tensor]] = {}  # unused rows of the contiguous blocks

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Returns a function that gives the tensor back."""
        if not _is_activation(tensor) or isinstance(tensor, torch.nn.Parameter):
            return tensor.detach
        rank, count, ranks = self._partitioning()
        size = -(-tensor.numel() // count)
        part = tensor.detach().reshape(-1)[rank * size : (rank + 1) * size]
        # Dropout's mask depends on the strides, so they must come back too.
        form, device = torch.empty_like(tensor, device="meta"), tensor.device
        home = torch.device("cpu") if self._settings.CPU_CHECKPOINT else device
        kept = self._allocate(size, tensor.dtype, home)
        kept[: len(part)] = part

        def unpack() -> Tensor:
            self.spare.clear()
            flat = kept.to(device)
            if count > 1:
                parts = flat.new_empty(count, size)
                self._settings.dist.all_gather(list(parts), flat, group=ranks)
                flat = parts.view(-1)[: form.numel()]
            whole = flat.view(form.shape)
            if form.is_contiguous():
                return whole
            return torch.empty_like(form, device=device).copy_(whole)

        return unpack

    def _partitioning(self) -> tuple[int, int, Any]:
        mpu = self._settings.mpu
        if mpu is None or not self._settings.PARTITION_ACTIVATIONS:
            return 0, 1, None
        kind = "tensor_model" if hasattr(mpu, "get_tensor_model_parallel_rank") else "model"
        rank, count, ranks = (
            getattr(mpu, f"get_{kind}_parallel_{what}")()
            for what in ("rank", "world_size", "group")
        )
        return rank, count, ranks

    def _allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        rows = self._settings.num_layers if self._settings.CONTIGUOUS_CHECKPOINTING else 1
        if not (spare := self.spare.pop((size, dtype, device), None)):
            spare = list(torch.empty(rows or 1, size, dtype=dtype, device=device))
        if len(spare) > 1:
            self.spare[size, dtype, device] = spare[1:]
        return spare[0]


def _is_activation(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
    return is_float and not value.is_sparse and not getattr(value, "no_checkpointing", False)


def _needs_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


@contextmanager
def _boundary(settings: Any, timer: str) -> Iterator[None]:
    if settings.SYNCHRONIZE:
        settings.get_accelerator().synchronize()
    if is_timed := settings.PROFILE_TIME:
        settings.timers = settings.timers or settings.Timers()
        settings.timers(timer).start()
    try:
        yield
    finally:
        if is_timed:
            settings.timers(timer).stop()
            settings.timers.log([timer])
    if settings.SYNCHRONIZE:
        settings.get_accelerator().synchronize()


class _Replay:
    """Calls a function with the same model-parallel random state each time, on flat values."""

    def __init__(self, settings: Any, function: Function, keywords: list[str]) -> None:
        self._settings, self._function, self._keywords = settings, function, keywords
        self._states: dict[str, Tensor] | None = None
        self.structure: Any = None  # of the function's result

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        tracker = self._settings.get_cuda_rng_tracker()
        states = tracker.get_states()
        if self._states is None:
            self._states = states
            return self._run("forward", values)
        tracker.set_states(dict(self._states))
        try:
            return self._run("backward", values)
        finally:
            tracker.set_states(states)

    def _run(self, timer: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        count = len(values) - len(self._keywords)
        with _boundary(self._settings, timer):
            result = self._function(*values[:count], **dict(zip(self._keywords, values[count:])))
        leaves, self.structure = pytree.tree_flatten(result)
        return tuple(leaves)


def _checkpointer(settings: Any, store: _Store, *, may_reenter: bool) -> Function:
    def checkpoint(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function`, and calls it again in backward instead of keeping its activations."""
        from torch.utils import checkpoint as torchs

        device = settings.get_accelerator().current_device_name()
        values = [v.to(device) if _is_activation(v) else v for v in (*args, *kwargs.values())]
        replay = _Replay(settings, function, list(kwargs))
        # The reentrant kind sees only plain arguments. Without one that needs a gradient, it
        # would leave the function's parameters with none.
        plain = sum(map(_needs_gradient, values))
        nested = sum(map(_needs_gradient, pytree.tree_flatten(values)[0])) - plain
        options: dict[str, Any] = {"use_reentrant": may_reenter and plain > 0 and not nested}
        if not options["use_reentrant"]:
            options["determinism_check"] = "none"  # ZeRO-3 changes its parameters' shapes.
        hooks = torch.autograd.graph.saved_tensors_hooks(store.pack, lambda unpack: unpack())
        is_stored = settings.CPU_CHECKPOINT or settings.PARTITION_ACTIVATIONS
        if torch.is_grad_enabled():
            # An early stop would skip the hooks with which ZeRO-3 releases parameters.
            with hooks if is_stored else nullcontext(), torchs.set_checkpoint_early_stop(False):
                leaves = torchs.checkpoint(replay, *values, **options)
        else:
            leaves = replay(*values)
        result = pytree.tree_unflatten(list(leaves), replay.structure)
        if type(result) in (tuple, list):  # DeepSpeed's callers expect a lone result unwrapped.
            return result[0] if len(result) == 1 else tuple(result)
        return result

    return torch._disable_dynamo(checkpoint)


def run_on_torchs(module: Any) -> None:
    """Replaces both kinds of checkpoint, and lets configure() come before init_distributed()."""
    store, comm = _Store(module), module.dist
    replace(
        module,
        checkpoint=_checkpointer(module, store, may_reenter=True),
        non_reentrant_checkpoint=_checkpointer(module, store, may_reenter=False),
    )

    @wrap(module, "reset")
    def _(original: Function) -> None:
        store.spare.clear()
        original()

    @wrap(module, "configure")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        alone = SimpleNamespace(get_rank=lambda: 0)  # It asks only in order to log once.
        with nullcontext() if comm.is_initialized() else swapped(module, "dist", alone):
            original(*args, **kwargs)
