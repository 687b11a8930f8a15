"""Resumes ZeRO-3 from a universal checkpoint, one flat tensor at a time, in memory or on disk.

Such a checkpoint has a folder for each parameter, with its whole weight and moments.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..hook import is_release
from ..offload.checkpoints import Load, Shapes, uses_disk
from ..offload.restoring import MASTER, Source, in_saved_order, restore
from ..optimizers.checkpoints import OWN_COUNTS
from ..patching import Function, overridden, wrap
from . import layout, reading

_WEIGHT, _MOMENTS = "fp32", ("exp_avg", "exp_avg_sq")
_REGROUP = "Use the groups that saved it, or pass load_optimizer_states=False."


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    of_members = ("params", "param_names", "step", OWN_COUNTS)
    return {key: value for key, value in group.items() if key not in of_members}


def _refuse(reason: str, remedy: str = "Resume with the model that saved it.") -> ValueError:
    return ValueError(f"The universal checkpoint does not fit: {reason}. {remedy}")


@dataclass(frozen=True)
class _Origin:
    """Where a parameter was in the optimizer that was saved."""

    group: int
    step: int


class _Reader:
    def __init__(self, engine: Any, folder: Path, shapes: Shapes) -> None:
        self._zero, self._folder, self._name_of = engine.optimizer, folder, engine.param_names
        self._names = [[self._name_of[p] for p in group] for group in self._zero.fp16_groups]
        self._saved = reading.load(folder / "optimizer_state.pt", "cpu", mmap=True)
        self._inner = self._saved.get("optimizer_state_dict") or {}  # Only ZeRO-3 saves it.
        self._groups = self._saved.get("param_groups") or self._inner.get("param_groups", ())
        self._members = self._saved.get("param_group_param_names") or shapes

    def _share(self, param: Any, key: str) -> Tensor:
        """Returns this rank's part of a weight or a moment, perhaps without its padding."""
        zero, size = self._zero, param.ds_tensor.ds_numel
        path = self._folder / self._name_of[param] / f"{key}.pt"
        if not path.is_file():
            raise _refuse(f"it has no {path}")
        if "param" in inspect.signature(zero.load_hp_checkpoint_state).parameters:
            # These releases also slice for tensor and expert parallelism.
            share: Tensor = zero.load_hp_checkpoint_state(str(path.parent), key, param=param)
            fits = len(share) == size
        else:
            whole = reading.load(path, "cpu", mmap=True)
            whole = (whole["param"] if isinstance(whole, dict) else whole).reshape(-1)
            start = size * torch.distributed.get_rank(zero.dp_process_group)
            share = whole[: param.ds_numel][start : start + size]
            # The converter can leave the padding of the ranks that had no values.
            fits = 0 <= len(whole) - param.ds_numel < self._saved["partition_count"]
        if not fits:
            raise _refuse(f"{path} does not have the parameter's {param.ds_numel} values")
        return share.detach()

    def _flat(self, index: int, key: str) -> Tensor:
        zero, start = self._zero, 0
        size = zero.fp16_partitioned_groups_flat_numel[index]
        flat = torch.zeros(size, dtype=zero.fp32_partitioned_groups_flat[index].dtype, device="cpu")
        for param in zero.fp16_groups[index]:
            share = self._share(param, key)
            flat[start : start + len(share)] = share
            start += param.ds_tensor.ds_numel
        return flat

    def _sources(self, index: int, with_state: bool) -> dict[str, Source]:
        for param in self._zero.fp16_groups[index]:
            self._share(param, _WEIGHT)  # A misfit is found before anything changes.
        sources: dict[str, Source] = {MASTER: partial(self._flat, index, _WEIGHT)}
        paths = [self._folder / name / f"{k}.pt" for name in self._names[index] for k in _MOMENTS]
        if with_state and any(map(Path.is_file, paths)):  # Before the first step, there are none.
            if missing := [path for path in paths if not path.is_file()]:
                raise _refuse(f"it has no {missing[0]}", "Convert the checkpoint again.")
            sources.update({key: partial(self._flat, index, key) for key in _MOMENTS})
        return sources

    def _origins(self) -> dict[str, _Origin]:
        """Below ZeRO-3, each group was one flat tensor, and each parameter has its step's file."""
        origins = {}
        for number, group in enumerate(self._groups):
            for index in group["params"] if self._inner else [number]:
                step = self._inner.get("state", {}).get(index, {}).get("step", group.get("step"))
                for name in self._members[index] if index < len(self._members) else ():
                    path = self._folder / name / "step.pt"
                    own = reading.load(path, "cpu") if path.is_file() else step
                    origins[name] = _Origin(group=number, step=int(own or 0))
        return origins

    def _match_groups(self, origins: dict[str, _Origin]) -> dict[int, int]:
        """Returns the number of the saved group that has each group's parameters."""
        saved = [_settings(each) for each in self._groups]
        order: dict[int, int] = {}
        for index, names in enumerate(self._names):
            group = self._zero.sub_group_to_group_id[index]
            for name in names:
                if name not in origins:
                    raise _refuse(f"{name} was in no group of its optimizer", _REGROUP)
                order.setdefault(group, origins[name].group)
                # Earlier releases give the scheduler its rates by position.
                expected = order[group] if is_release(">=0.20.4") else min(group, len(saved) - 1)
                if saved[origins[name].group] != saved[expected]:
                    raise _refuse(f"{name} was in another group, with other settings", _REGROUP)
        return order

    def _state(self, found: list[dict[str, Source]]) -> dict[str, Any]:
        """Returns the optimizer's state without its tensors."""
        zero, origins, states = self._zero, self._origins(), {}
        order = self._match_groups(origins)
        groups = [
            {**_settings(own), **_settings(self._groups[order[at]] if at in order else {})}
            for at, own in enumerate(zero.optimizer.param_groups)
        ]
        for group in groups:
            group["params"] = []
        for number, index in enumerate(in_saved_order(zero)):
            groups[zero.sub_group_to_group_id[index]]["params"].append(number)
            if len(found[index]) > 1:
                states[number] = {"step": max(origins[name].step for name in self._names[index])}
        # From 0.20.4, the engine puts the scheduler's rates into this order.
        zero.universal_param_group_order = [order.get(each, each) for each in range(len(groups))]
        zero.universal_saved_param_group_count = len(self._groups)
        scaling = ("loss_scaler", "dynamic_loss_scale", "overflow")
        return {
            "optimizer_state_dict": {"state": states, "param_groups": groups},
            **{name: self._saved.get(name, getattr(zero, name)) for name in scaling},
        }

    def load(self, with_state: bool) -> None:
        found = [self._sources(index, with_state) for index in range(len(self._names))]
        restore(self._zero, self._state(found) if with_state else {}, found, with_state)


class _UniversalLoad(Load):
    def _take_shapes(self, saved: Shapes) -> None:
        self._shapes = saved

    def _readers(self, directory: str, tag: object, with_state: bool) -> dict[str, Function]:
        folder = Path(directory, str(tag), layout.UNIVERSAL)
        reader = _Reader(self._engine, folder, self._shapes)
        return {"_load_universal_checkpoint": lambda *args, **kwargs: reader.load(with_state)}


def resume_stage_3(module: Any) -> None:
    """Replaces ZeRO-3's own loader, except where that is right: in memory, from 0.20.4."""

    @wrap(module.DeepSpeedEngine, "load_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        is_stage_3 = hasattr(engine.optimizer, "sub_group_to_group_id")
        needs_ours = is_stage_3 and (uses_disk(engine) or is_release("<0.20.4"))
        if needs_ours and engine.load_universal_checkpoint():
            return _UniversalLoad(engine).run(original, *args, **kwargs)
        return original(engine, *args, **kwargs)

    if is_release("<0.18"):

        @wrap(module.DeepSpeedEngine, "save_checkpoint")
        def _save(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
            """With `load_universal`, every rank would write its model under rank 0's name."""
            with overridden(engine, load_universal_checkpoint=lambda: False):
                return original(engine, *args, **kwargs)
