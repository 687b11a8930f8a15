"""Puts master weights and optimizer state into a ZeRO-3 optimizer, in memory or on disk."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, Callable, Union

import torch
from torch import Tensor

from ...native.tensors import bytes_of

# A tensor in the saved state, a copy of a swap file, or a function that reads the values.
Source = Union[Tensor, Path, Callable[[], Tensor]]

MASTER = ""  # Among a sub-group's tensors, which otherwise go by the optimizer's names.
_MOMENTUM = "momentum_buffer"


def _file_id(name: str, master: Any) -> str:
    return f"{name}-{master.ds_id}" if name else str(master.ds_id)


def swap_file(folder: Path | str, name: str, master: Tensor) -> Path:
    return Path(folder, f"{_file_id(name, master)}.tensor.swp")


def swap_paths(swapped: Any) -> list[str]:
    """Returns a sub-group's swap files, which old releases keep in a list beside the tensors."""
    return swapped.swap_paths if hasattr(swapped, "swap_paths") else swapped.get_swap_paths()  # type: ignore[no-any-return]


def in_saved_order(zero: Any) -> list[int]:
    """Returns the sub-groups' indexes in the order of the optimizer's state."""
    return sorted(range(len(zero.fp16_groups)), key=zero.sub_group_to_group_id.__getitem__)


def _values(source: Source, like: Tensor, size: int) -> Tensor:
    if isinstance(source, Tensor):
        return source.detach()
    if callable(source):
        return source()
    values = torch.empty(size, dtype=like.dtype, device="cpu")
    with source.open("rb") as file:
        file.readinto(bytes_of(values).numpy().data)
    return values


def _put_in_memory(zero: Any, index: int, sources: dict[str, Source]) -> None:
    master, size = (
        zero.fp32_partitioned_groups_flat[index],
        zero.fp16_partitioned_groups_flat_numel[index],
    )
    for name, source in sources.items():
        if name == MASTER:
            master.data.copy_(_values(source, master, size))
        elif not isinstance(source, Tensor):  # Those came with load_state_dict().
            zero.optimizer.state[master][name] = _values(source, master, size).to(master.device)


def _put_on_disk(zero: Any, index: int, sources: dict[str, Source], with_state: bool) -> None:
    swapper, master = zero.optimizer_swapper, zero.fp32_partitioned_groups_flat[index]
    size = zero.fp16_partitioned_groups_flat_numel[index]
    padded = swapper._io_aligned_numel(size)
    placeholders = []
    for name, source in sources.items():
        path = swap_file(swapper.swap_folder, name, master)
        if isinstance(source, Path):
            shutil.copyfile(source, path)
        else:
            values = _values(source, master, size).to("cpu", master.dtype)
            path.write_bytes(bytes_of(values).numpy().data)
        os.truncate(path, padded * master.element_size())
        if name != MASTER:
            placeholder: Any = master.new_empty(0)
            placeholder.ds_id = _file_id(name, master)
            zero.optimizer.state[master][name] = placeholder
            placeholders.append(placeholder)
    if with_state:
        swapped = swapper.swap_params_info[master.ds_id]
        swapped.tensors, swapped.has_state_tensors = swapped.tensors[:1], False
        del swap_paths(swapped)[1:]
        if placeholders:
            swapped.add_state_tensors(placeholders)


def _restore_resident_momentum(zero: Any, found: list[dict[str, Source]]) -> None:
    """Loads the Muon momentum that ZeRO keeps in memory, and takes it out of `found`.

    ZeRO steps its own reference to each buffer, so the values have to go into that tensor.
    """
    for index, buffer in getattr(zero, "muon_momentum_buffer_partitioned_groups_flat", {}).items():
        if (source := found[index].pop(_MOMENTUM, None)) is not None:
            master = zero.fp32_partitioned_groups_flat[index]
            buffer.copy_(_values(source, master, buffer.numel()))
            zero.optimizer.state[master][_MOMENTUM] = buffer


def _update_parameters(zero: Any) -> None:
    timers: set[str] = set()
    for index in range(len(zero.fp16_groups)):
        is_on_disk = zero._swappable_optimizer_subgroup(index)
        if is_on_disk:
            zero._prepare_sub_group(index, timers)
        zero._reassign_or_swap_out_partitioned_parameters(index)
        if is_on_disk:
            zero._release_sub_group(index, timers)


def restore(
    zero: Any, saved: dict[str, Any], found: list[dict[str, Source]], with_state: bool
) -> None:
    """Loads each sub-group's tensors from `found`, and all else from the `saved` state."""
    if with_state:
        zero._set_fp32_optimizer_param_groups()
        try:
            zero.optimizer.load_state_dict(saved["optimizer_state_dict"])
        finally:
            zero._clear_fp32_optimizer_param_groups()
        for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
            setattr(zero, name, saved[name])
        _restore_resident_momentum(zero, found)
    for index, sources in enumerate(found):
        if zero._swappable_optimizer_subgroup(index):
            _put_on_disk(zero, index, sources, with_state)
        else:
            _put_in_memory(zero, index, sources)
    if with_state and hasattr(zero, "_move_state_to_backup_optimizer"):
        zero._move_state_to_backup_optimizer()
    _update_parameters(zero)
