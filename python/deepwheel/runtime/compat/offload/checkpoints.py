"""Saves and loads checkpoints of ZeRO-3 engines with optimizer state or parameters on disk.

The layout is DeepSpeed's. A tensor that was on disk is empty in the saved state, and its values
are in offloaded_tensors/, in a file named by the range of parameter ids that it covers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...native.optimizers.moments import BLOCKS
from ..checkpoints.layout import SWAP_COPIES
from ..checkpoints.saving import copy_into_checkpoint
from ..patching import Function, overridden, wrap
from .restoring import MASTER, Source, in_saved_order, live_files, restore, stored_form, swap_file

Shapes = Sequence[Mapping[str, Sequence[int]]]  # the parameters of each flat master tensor


def uses_disk(engine: Any) -> bool:
    zero = engine.optimizer
    flat_parameters = getattr(zero, "fp16_partitioned_groups_flat", ())
    return getattr(zero, "swap_optimizer", False) or any(each is None for each in flat_parameters)


def _rank_folder(engine: Any, directory: str, tag: object) -> Path:
    rank = engine.local_rank if engine.use_node_local_storage() else engine.global_rank
    return Path(directory, str(tag), SWAP_COPIES, f"rank{rank:02}")


def mapped_copy(master: Any, folder: Path, rank: int, name: str = MASTER) -> Tensor:
    """Returns a sub-group's master tensor, or maps one of its swap files in a tag's folder.

    A file has padding after the values.
    """
    if name == MASTER and (master.numel() or not hasattr(master, "ds_id")):
        return master.detach()  # type: ignore[no-any-return]
    files = folder / SWAP_COPIES
    files = files / f"rank{rank:02}" if any(files.glob("rank*")) else files
    if not (path := swap_file(files, name, master)).is_file():
        raise FileNotFoundError(f"{path} is missing. It holds values that were offloaded to disk.")
    dtype = torch.uint8 if name == BLOCKS else master.dtype
    size = path.stat().st_size // dtype.itemsize
    return torch.from_file(str(path), shared=False, size=size, dtype=dtype, device="cpu")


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


def _find_sources(
    zero: Any, saved: dict[str, Any], folder: Path, with_state: bool
) -> list[dict[str, Source]]:
    """Finds each sub-group's full-size tensors, in the saved state or in files, and checks them."""
    masters = saved["fp32_flat_groups"]
    if [*map(_id_span, masters)] != [*map(_id_span, zero.fp32_partitioned_groups_flat)]:
        raise _refuse("its sub-groups hold other parameters")
    states = saved["optimizer_state_dict"]["state"] if with_state else {}
    numbers = {index: number for number, index in enumerate(in_saved_order(zero))}
    found = []
    for index, master in enumerate(masters):
        own_dtype = zero.fp32_partitioned_groups_flat[index].dtype
        sources: dict[str, Source] = {}
        for name, value in {MASTER: master, **states.get(numbers[index], {})}.items():
            size, dtype = stored_form(zero, index, name)
            if not isinstance(value, Tensor) or (name and value.numel() not in (0, size)):
                continue
            if value.numel() == size:
                sources[name] = value
                continue
            sources[name] = path = swap_file(folder, name, master)
            if value.numel() or master.dtype != own_dtype:
                raise _refuse(f"sub-group {index} has another size or type")
            if not path.is_file() or path.stat().st_size < size * dtype.itemsize:
                raise _refuse(f"{path} is missing or too short")
        found.append(sources)
    return found


class Load:
    """Replaces some of the engine's methods during one load_checkpoint()."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._load_model, self._load_zero = engine._load_checkpoint, engine._load_zero_checkpoint
        self._still_to_load: tuple[str, object] | None = None
        self._is_module_only = False

    def _take_shapes(self, saved: Shapes) -> None:
        own = self._engine._get_zero_param_shapes()
        if [[*each.items()] for each in saved] != [[*each.items()] for each in own]:
            raise _refuse("its parameters have other names or shapes")
        if self._engine.loaded_checkpoint_dp_world_size != self._engine.seq_dp_world_size:
            raise _refuse("it has another number of ranks")

    def _readers(self, directory: str, tag: object, with_state: bool) -> dict[str, Function]:
        """Returns the overrides of the optimizer's methods that load its state."""
        folder, zero = _rank_folder(self._engine, directory, tag), self._engine.optimizer
        folder = folder if folder.exists() else folder.parent

        def read(saved: dict[str, Any], **options: object) -> None:
            restore(zero, saved, _find_sources(zero, saved, folder, with_state), with_state)

        return {"_rigid_load_state_dict": read}

    def _model(self, directory: str, tag: object, **options: Any) -> Any:
        # With False, some releases would first put together the weights of the latest tag.
        path, rest = self._load_model(directory, tag, **{**options, "load_optimizer_states": True})
        if path is not None:
            self._still_to_load = directory, tag
            self._is_module_only = options.get("load_module_only", False)
            self._take_shapes(rest.get("param_shapes") or [])
        return path, rest

    def _zero(self, directory: str, tag: object, load_optimizer_states: bool = True) -> bool:
        self._still_to_load = None
        with_state = load_optimizer_states and not self._is_module_only
        with overridden(self._engine.optimizer, **self._readers(directory, tag, with_state)):
            if self._load_zero(directory, tag, with_state) is False:
                raise _refuse("it has no optimizer files")
        return True

    def run(self, load_checkpoint: Function, *args: Any, **kwargs: Any) -> Any:
        engine, zero = self._engine, self._engine.optimizer
        ours = {"_load_checkpoint": self._model, "_load_zero_checkpoint": self._zero}
        with (
            overridden(engine, **_copying_files(lambda: False), **ours),
            overridden(zero, _restore_from_bit16_weights=lambda: None),
        ):
            result = load_checkpoint(engine, *args, **kwargs)
        if self._still_to_load:  # Older releases look for the weights only in the model's file.
            zero.checkpoint_event_prologue()
            self._zero(*self._still_to_load, load_optimizer_states=False)
            zero.checkpoint_event_epilogue()
        return result


def _has_swap_files(load_dir: str, tag: object = None, *args: object, **kwargs: object) -> bool:
    folders = Path(load_dir).glob("*") if tag is None else [Path(load_dir, str(tag))]
    return any((each / SWAP_COPIES).is_dir() for each in folders)


def resume_whole(module: Any) -> None:
    """Makes load_checkpoint() restore all state that is on disk, or was when it was saved.

    Stock fails, or silently loses the moments and step counts, or all the weights.
    """

    @wrap(module.DeepSpeedEngine, "load_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        is_stage_3 = hasattr(engine.optimizer, "sub_group_to_group_id")
        needs_ours = uses_disk(engine) or (is_stage_3 and _has_swap_files(*args, **kwargs))
        if not needs_ours or engine.load_universal_checkpoint():
            return original(engine, *args, **kwargs)
        return Load(engine).run(original, *args, **kwargs)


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
            for path in live_files(engine.optimizer):
                copy_into_checkpoint(engine, path, folder / path.name)
            is_copied = True

        copying = _copying_files(lambda: not is_copied)
        with overridden(engine, _save_zero_checkpoint=save_with_files, **copying):
            return original(engine, *args, **kwargs)
