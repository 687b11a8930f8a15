"""Puts master weights and optimizer state into a ZeRO-3 optimizer, in memory or on disk."""

from __future__ import annotations

import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Callable, Union

import torch
from torch import Tensor

from ...native.abi import BLOCK_BYTES, Rule
from ...native.optimizers import moments
from ...native.optimizers.moments import BLOCKS
from ...native.tensors import bytes_of
from ..optimizers import precision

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


def stored_form(zero: Any, index: int, name: str) -> tuple[int, torch.dtype]:
    """Returns the size and dtype of one of a sub-group's tensors in a file, without its padding."""
    size = zero.fp16_partitioned_groups_flat_numel[index]
    if name == BLOCKS:
        return moments.bytes_for(size), torch.uint8
    return size, zero.fp32_partitioned_groups_flat[index].dtype


def _values(zero: Any, index: int, name: str, source: Source) -> Tensor:
    if isinstance(source, Tensor):
        return source.detach()
    if callable(source):
        return source()
    size, dtype = stored_form(zero, index, name)
    values = torch.empty(size, dtype=dtype, device="cpu")
    with source.open("rb") as file:
        file.readinto(bytes_of(values).numpy().data)
    return values.view(-1, BLOCK_BYTES) if name == BLOCKS else values


def _in_own_form(zero: Any, index: int, sources: dict[str, Source]) -> dict[str, Source]:
    """Converts saved moments to or from 8 bits, if the optimizer keeps them the other way."""
    (mean, square), has_blocks = Rule.ADAM.moments, precision.has_blocks(zero.optimizer)

    def read(name: str) -> Tensor:
        return _values(zero, index, name, sources[name])

    @functools.cache
    def unpacked() -> tuple[Tensor, Tensor]:
        return moments.unpack(read(BLOCKS), zero.fp16_partitioned_groups_flat_numel[index])

    if has_blocks and mean in sources:
        return {MASTER: sources[MASTER], BLOCKS: lambda: moments.pack(read(mean), read(square))}
    if not has_blocks and BLOCKS in sources:
        return {MASTER: sources[MASTER], mean: lambda: unpacked()[0], square: lambda: unpacked()[1]}
    return sources


def _put_in_memory(zero: Any, index: int, sources: dict[str, Source]) -> None:
    master = zero.fp32_partitioned_groups_flat[index]
    for name, source in sources.items():
        if name == MASTER:
            master.data.copy_(_values(zero, index, name, source))
        elif name not in (state := zero.optimizer.state[master]) or not state[name].numel():
            # The others came with load_state_dict().
            state[name] = _values(zero, index, name, source).to(master.device)


def register_state(zero: Any, index: int, names: Iterable[str]) -> None:
    """Tells the optimizer and its swapper that a sub-group's state is in these files."""
    master, placeholders = zero.fp32_partitioned_groups_flat[index], []
    for name in names:
        placeholder: Any = master.new_empty(0, dtype=stored_form(zero, index, name)[1])
        placeholder.ds_id = _file_id(name, master)
        zero.optimizer.state[master][name] = placeholder
        if name != BLOCKS:  # The swapper knows only tensors of the master's size and dtype.
            placeholders.append(placeholder)
    swapped = zero.optimizer_swapper.swap_params_info[master.ds_id]
    swapped.tensors, swapped.has_state_tensors = swapped.tensors[:1], False
    del swap_paths(swapped)[1:]
    if placeholders:
        swapped.add_state_tensors(placeholders)
    # Otherwise older releases would look for state themselves, and find the blocks.
    swapped.has_state_tensors |= BLOCKS in zero.optimizer.state[master]


def live_files(zero: Any) -> list[Path]:
    """Returns the swap files that hold the optimizer's masters and state."""
    swapper = zero.optimizer_swapper
    paths = [Path(path) for each in swapper.swap_params_info.values() for path in swap_paths(each)]
    for master in zero.fp32_partitioned_groups_flat:
        if BLOCKS in zero.optimizer.state.get(master, {}) and not master.numel():
            paths.append(swap_file(swapper.swap_folder, BLOCKS, master))
    return paths


def _put_on_disk(zero: Any, index: int, sources: dict[str, Source], with_state: bool) -> None:
    swapper, master = zero.optimizer_swapper, zero.fp32_partitioned_groups_flat[index]
    for name, source in sources.items():
        path = swap_file(swapper.swap_folder, name, master)
        size, dtype = stored_form(zero, index, name)
        if isinstance(source, Path):
            shutil.copyfile(source, path)
        else:
            values = _values(zero, index, name, source).to("cpu", dtype)
            path.write_bytes(bytes_of(values).numpy().data)
        if name != BLOCKS:
            os.truncate(path, swapper._io_aligned_numel(size) * dtype.itemsize)
    if with_state:
        register_state(zero, index, [name for name in sources if name != MASTER])


def _restore_resident_momentum(zero: Any, found: list[dict[str, Source]]) -> None:
    """Loads the Muon momentum that ZeRO keeps in memory, and takes it out of `found`.

    ZeRO steps its own reference to each buffer, so the values have to go into that tensor.
    """
    for index, buffer in getattr(zero, "muon_momentum_buffer_partitioned_groups_flat", {}).items():
        if (source := found[index].pop(_MOMENTUM, None)) is not None:
            master = zero.fp32_partitioned_groups_flat[index]
            buffer.copy_(_values(zero, index, _MOMENTUM, source))
            zero.optimizer.state[master][_MOMENTUM] = buffer


def _update_parameters(zero: Any) -> None:
    if in_pieces := vars(zero).get("_deepwheel_after_load"):
        in_pieces(zero)
        return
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
    for index, given in enumerate(found):
        sources = _in_own_form(zero, index, given)
        if zero._swappable_optimizer_subgroup(index):
            _put_on_disk(zero, index, sources, with_state)
        else:
            _put_in_memory(zero, index, sources)
    if with_state and hasattr(zero, "_move_state_to_backup_optimizer"):
        zero._move_state_to_backup_optimizer()
    _update_parameters(zero)
