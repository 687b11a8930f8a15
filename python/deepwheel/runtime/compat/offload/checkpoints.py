"""Saves and loads checkpoints of ZeRO-3 engines with optimizer state or parameters on disk.

The layout is DeepSpeed's. A tensor that was on disk is empty in the saved state, and its values
are in offloaded_tensors/, in a file named by the range of parameter ids that it covers.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Any, Union

import torch
from torch import Tensor

from ...native.tensors import bytes_of
from ..checkpoints.layout import SWAP_COPIES
from ..checkpoints.saving import copy_into_checkpoint
from ..patching import Function, overridden, wrap

Source = Union[Tensor, Path]

_MASTER = ""  # Among a sub-group's tensors, which otherwise go by the optimizer's names.
_MOMENTUM = "momentum_buffer"


def uses_disk(engine: Any) -> bool:
    zero = engine.optimizer
    flat_parameters = getattr(zero, "fp16_partitioned_groups_flat", ())
    return getattr(zero, "swap_optimizer", False) or any(each is None for each in flat_parameters)


def _file_id(name: str, master: Any) -> str:
    return f"{name}-{master.ds_id}" if name else str(master.ds_id)


def _file(folder: Path | str, name: str, master: Tensor) -> Path:
    return Path(folder, f"{_file_id(name, master)}.tensor.swp")


def _rank_folder(engine: Any, directory: str, tag: object) -> Path:
    rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
    return Path(directory, str(tag), SWAP_COPIES, f"rank{rank:02}")


def _refuse(reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint does not fit: {reason}. Resume with the model, the number of ranks and "
        "the sub_group_size that saved it, and with all of its files."
    )


def _id_span(master: Any) -> int:
    ids = master.ds_id.split("_")
    return int(ids[-1]) - int(ids[0])


def _copying_files(answer: Function) -> dict[str, Function]:
    """Returns overrides, under both its names, of the method that has the swap folder copied."""
    return dict.fromkeys(("zero_has_nvme_offload", "zero_nvme_offload_optimizer"), answer)


def _paths(swapped: Any) -> list[str]:
    """Returns a sub-group's swap files, which old releases keep in a list beside the tensors."""
    return swapped.swap_paths if hasattr(swapped, "swap_paths") else swapped.get_swap_paths()  # type: ignore[no-any-return]


def _in_saved_order(zero: Any) -> list[int]:
    """Returns the sub-groups' indexes in the order of the optimizer's state."""
    return sorted(range(len(zero.fp16_groups)), key=zero.sub_group_to_group_id.__getitem__)


def _find_sources(
    zero: Any, saved: dict[str, Any], folder: Path, with_state: bool
) -> list[dict[str, Source]]:
    """Finds each sub-group's full-size tensors, in the saved state or in files, and checks them."""
    masters = saved["fp32_flat_groups"]
    if [*map(_id_span, masters)] != [*map(_id_span, zero.fp32_partitioned_groups_flat)]:
        raise _refuse("its sub-groups hold other parameters")
    states = saved["optimizer_state_dict"]["state"] if with_state else {}
    numbers = {index: number for number, index in enumerate(_in_saved_order(zero))}
    found = []
    for index, master in enumerate(masters):
        size = zero.fp16_partitioned_groups_flat_numel[index]
        dtype = zero.fp32_partitioned_groups_flat[index].dtype
        sources: dict[str, Source] = {}
        for name, value in {_MASTER: master, **states.get(numbers[index], {})}.items():
            if not isinstance(value, Tensor) or (name and value.numel() not in (0, size)):
                continue
            if value.numel() == size:
                sources[name] = value
                continue
            sources[name] = path = _file(folder, name, master)
            if value.numel() or master.dtype != dtype:
                raise _refuse(f"sub-group {index} has another size or type")
            if not path.is_file() or path.stat().st_size < size * dtype.itemsize:
                raise _refuse(f"{path} is missing or too short")
        found.append(sources)
    return found


def _values(source: Source, like: Tensor, size: int) -> Tensor:
    if isinstance(source, Tensor):
        return source.detach()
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
        if name == _MASTER:
            master.data.copy_(_values(source, master, size))
        elif isinstance(source, Path):
            zero.optimizer.state[master][name] = _values(source, master, size).to(master.device)


def _put_on_disk(zero: Any, index: int, sources: dict[str, Source], with_state: bool) -> None:
    swapper, master = zero.optimizer_swapper, zero.fp32_partitioned_groups_flat[index]
    padded = swapper._io_aligned_numel(zero.fp16_partitioned_groups_flat_numel[index])
    placeholders = []
    for name, source in sources.items():
        path = _file(swapper.swap_folder, name, master)
        if isinstance(source, Path):
            shutil.copyfile(source, path)
        else:
            path.write_bytes(bytes_of(source.to("cpu", master.dtype)).numpy().data)
        os.truncate(path, padded * master.element_size())
        if name != _MASTER:
            placeholder: Any = master.new_empty(0)
            placeholder.ds_id = _file_id(name, master)
            zero.optimizer.state[master][name] = placeholder
            placeholders.append(placeholder)
    if with_state:
        swapped = swapper.swap_params_info[master.ds_id]
        swapped.tensors, swapped.has_state_tensors = swapped.tensors[:1], False
        del _paths(swapped)[1:]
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


def _restore(zero: Any, saved: dict[str, Any], folder: Path, with_state: bool) -> None:
    found = _find_sources(zero, saved, folder, with_state)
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


class _Load:
    """Replaces some of the engine's methods during one load_checkpoint()."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._load_model, self._load_zero = engine._load_checkpoint, engine._load_zero_checkpoint
        self.still_to_load: tuple[str, object] | None = None

    def model(self, directory: str, tag: object, **options: Any) -> Any:
        # With False, some releases would first put together the weights of the latest tag.
        path, rest = self._load_model(directory, tag, **{**options, "load_optimizer_states": True})
        if path is not None:
            self.still_to_load = directory, tag
            shapes = self._engine._get_zero_param_shapes()
            if [[*each.items()] for each in rest["param_shapes"]] != [
                [*each.items()] for each in shapes
            ]:
                raise _refuse("its parameters have other names or shapes")
            if self._engine.loaded_checkpoint_dp_world_size != self._engine.seq_dp_world_size:
                raise _refuse("it has another number of ranks")
        return path, rest

    def zero(self, directory: str, tag: object, load_optimizer_states: bool = True) -> bool:
        self.still_to_load = None
        folder = _rank_folder(self._engine, directory, tag)
        folder = folder if folder.exists() else folder.parent

        def restore(saved: dict[str, Any], **options: object) -> None:
            _restore(self._engine.optimizer, saved, folder, load_optimizer_states)

        with overridden(self._engine.optimizer, _rigid_load_state_dict=restore):
            if self._load_zero(directory, tag, load_optimizer_states) is False:
                raise _refuse("it has no optimizer files")
        return True


def resume_whole(module: Any) -> None:
    """Makes load_checkpoint() restore all the state of an engine that offloads to disk.

    Stock fails, or silently loses the moments and step counts, or all the weights.
    """

    @wrap(module.DeepSpeedEngine, "load_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not uses_disk(engine) or engine.load_universal_checkpoint():
            return original(engine, *args, **kwargs)
        load, zero = _Load(engine), engine.optimizer
        ours: dict[str, Function] = {
            "_load_checkpoint": load.model,
            "_load_zero_checkpoint": load.zero,
        }
        with (
            overridden(engine, **_copying_files(lambda: False), **ours),
            overridden(zero, _restore_from_bit16_weights=lambda: None),
        ):
            result = original(engine, *args, **kwargs)
        if load.still_to_load:  # Older releases look for the weights only in the model's file.
            zero.checkpoint_event_prologue()
            load.zero(*load.still_to_load, load_optimizer_states=False)
            zero.checkpoint_event_epilogue()
        return result


def save_live_files(module: Any) -> None:
    """Makes save_checkpoint() copy only the swap files in use.

    Stock copies stale files too, and fails halfway on a second rank.
    """
    has_rank_folders = hasattr(module, "dp_index_to_str")

    @wrap(module.DeepSpeedEngine, "save_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(engine.optimizer, "swap_optimizer", False):
            with overridden(engine, **_copying_files(lambda: False)):
                return original(engine, *args, **kwargs)
        save_zero, is_copied = engine._save_zero_checkpoint, False

        def save_with_files(directory: str, tag: object) -> None:
            nonlocal is_copied
            save_zero(directory, tag)
            folder = _rank_folder(engine, directory, tag)
            folder = folder if has_rank_folders or engine.world_size > 1 else folder.parent
            for swapped in engine.optimizer.optimizer_swapper.swap_params_info.values():
                for path in map(Path, _paths(swapped)):
                    copy_into_checkpoint(engine, path, folder / path.name)
            is_copied = True

        copying = _copying_files(lambda: not is_copied)
        with overridden(engine, _save_zero_checkpoint=save_with_files, **copying):
            return original(engine, *args, **kwargs)
