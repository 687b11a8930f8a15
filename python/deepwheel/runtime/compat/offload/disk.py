"""Fixes for ZeRO-Infinity and the fast file writer."""

from __future__ import annotations

import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...native.files import locked
from ..patching import Function, replace, wrap

_HANDLE_SETTINGS = ("block_size", "queue_depth", "intra_op_parallelism")


class _LockingAccelerator:
    """An accelerator proxy that pins with our locked memory instead of torch's."""

    def __init__(self, accelerator: object) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def pin_memory(self, tensor: Tensor, **options: object) -> Tensor:
        return locked.zeros(tensor.numel(), tensor.dtype).view(tensor.shape).copy_(tensor)

    def is_pinned(self, tensor: Tensor) -> bool:
        return locked.is_pinned(tensor)


def lock_buffers(module: ModuleType) -> None:
    """Gives the swappers our locked memory.

    Stock requires memory that torch has pinned, which torch cannot do without a GPU.
    """

    @wrap(module, "get_accelerator")
    def _(original: Function) -> _LockingAccelerator:
        return _LockingAccelerator(original())


def lock_writer_buffer(module: Any) -> None:
    """Gives the fast checkpoint writer a buffer of our locked memory.

    Stock asks torch to pin it, which fails without a GPU.
    """

    def set_up(factory: Any, aio_config: dict[str, Any]) -> None:
        settings = {name: aio_config[name] for name in _HANDLE_SETTINGS}
        factory._dnvme_handle = module.AsyncIOBuilder().load().aio_handle(**settings)
        factory._io_buffer = locked.zeros(factory._io_buffer_size, torch.uint8)

    replace(module.CheckpointWriterFactory, _setup_for_aio=set_up)


def register_once(module: ModuleType) -> None:
    """Skips CUDA's registration of our locked memory.

    pin_memory has registered its tensors with CUDA already, and a second time is an error.
    """

    @wrap(module.CUDA_Accelerator, "register_host_memory")
    def _(original: Function, accelerator: object, address: int, num_bytes: int) -> Any:
        return not locked.holds(address, num_bytes) and original(accelerator, address, num_bytes)


def keep_parameter_dtype(module: ModuleType) -> None:
    """Keeps the dtype of a swapped-out parameter.

    Stock reports float16 for it, and gathers it as that.
    """

    @wrap(module.AsyncPartitionedParameterSwapper, "__init__")
    def _(original: Function, swapper: Any, *args: Any, **kwargs: Any) -> None:
        original(swapper, *args, **kwargs)
        swapper.invalid_buffer = torch.ones((), dtype=swapper.dtype, device="cpu")


def keep_counts_in_memory(module: ModuleType) -> None:
    """Swaps out only the state that has a value for each weight."""

    @wrap(module.OptimizerSwapper, "_get_state_tensors")
    def _(original: Function, swapper: Any, master: Tensor) -> list[Tensor]:
        return [each for each in original(swapper, master) if each.dim()]


def keep_every_gradient(module: ModuleType) -> None:
    """Swaps out every gradient of a bucket.

    Stock writes only the last one to disk, and reports no error.
    """

    @wrap(module.DeepSpeedZeroOptimizer_Stage3, "partition_grads")
    def _(original: Function, zero: Any, params: list[Tensor], grads: list[Tensor]) -> Any:
        if not zero.swap_optimizer:
            return original(zero, params, grads)
        return [each for pair in zip(params, grads) for each in original(zero, pair[:1], pair[1:])]


def name_masters_in_time(module: ModuleType) -> None:
    """Names a sub-group's float32 copy before it is swapped out.

    With parameters and optimizer state both on disk, stock writes it before it has a file name.
    """
    kind = module.DeepSpeedZeroOptimizer_Stage3
    names_by_ends = "ds_id_begin" in kind._create_fp32_partitions.__code__.co_varnames

    @wrap(kind, "_swap_in_sub_group_to_flat_buffer")
    def _(original: Function, zero: Any, buffer: Tensor, index: int) -> None:
        ids = zero.fp16_partitioned_groups_flat_id[index]
        for master in zero.fp32_partitioned_groups_flat[index : index + 1]:
            master.ds_id = "_".join(map(str, (ids[0], ids[-1]) if names_by_ends else ids))
        original(zero, buffer, index)


def _open_for_writer(path: str, flags: int) -> int:
    fresh = os.O_TRUNC if flags & os.O_CREAT else 0
    return os.open(path, flags | fresh | getattr(os, "O_BINARY", 0), 0o666)


def write_anywhere(module: Any) -> None:
    """Makes the fast writer truncate its file, and open it in binary mode without O_DIRECT.

    Windows lacks O_DIRECT, and async_io reopens the descriptor for direct I/O anyway. Before
    0.20.4, stock also keeps an old file's length, and so appends its tail in the wrong place.
    """
    replace(module, os=SimpleNamespace(**{**vars(os), "O_DIRECT": 0, "open": _open_for_writer}))


def close_when_done(module: ModuleType) -> None:
    """Makes the fast writer sync and close its file.

    Stock leaves it open, so Windows cannot delete or rename it.
    """

    @wrap(module.FastFileWriter, "_fini")
    def _(original: Function, writer: Any) -> None:
        if not writer._io_buffer_is_empty():
            writer._force_drain()  # This may reopen the file.
            writer._io_buffer.reset()
        descriptor = writer._aio_fd
        original(writer)
        if descriptor != module.INVALID_FD:
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def need_asserts(module: ModuleType) -> None:
    """Refuses disk I/O under `python -O`.

    DeepSpeed starts and awaits its transfers inside assert statements.
    """

    def checked(original: Function, *args: Any, **kwargs: Any) -> Any:
        if sys.flags.optimize:
            raise RuntimeError(
                "DeepSpeed would skip its disk I/O under `python -O`. Leave out -O, and unset "
                "PYTHONOPTIMIZE."
            )
        return original(*args, **kwargs)

    if writers_buffer := getattr(module, "Base_IO_Buffer", None):
        wrap(writers_buffer, "__init__")(checked)
    else:
        wrap(module, "swap_out_tensors")(checked)
