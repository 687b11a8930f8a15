"""Reads the float32 weights of a data-parallel checkpoint, from any release and any stage."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints import reading
from ..offload.checkpoints import Shapes, mapped_copy
from .zenflow import STATE_KEY, is_in_config

_PLAIN_FILE = re.compile(r"(bf16_)?(zero_pp_rank_(\d+)_)?mp_rank_00_(model|optim)_states\.pt")
_PARTITIONS = "single_partition_of_fp32_groups"


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor that is read only when asked for. It fits zero_to_fp32's lazy mode."""

    parts: Sequence[Tensor]  # flat, in order, and perhaps with padding at the end
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.parts[0].is_floating_point() else self.parts[0].dtype

    def contiguous(self) -> Tensor:
        """Returns the values, in memory of their own."""
        whole, filled = torch.empty(self.shape, dtype=self.dtype, device="cpu"), 0
        for part in self.parts:
            values = part.detach()[: whole.numel() - filled]
            whole.view(-1)[filled : filled + len(values)] = values
            filled += len(values)
        return whole


def _weight(name: str, parts: Sequence[Tensor], shape: Sequence[int]) -> Weight:
    weight = Weight([part.reshape(-1) for part in parts], torch.Size(shape))
    if sum(map(len, weight.parts)) < weight.shape.numel():
        raise ValueError(f"The checkpoint lacks some of the values of {name}. Save it again.")
    return weight


def _load(path: Path) -> Any:
    return reading.load(path, "cpu", mmap=True)


def _files(folder: Path, kind: str) -> list[Path] | None:
    """Returns the files of one kind by rank, or None if the model is split in any other way."""
    ranks = {}
    for path in folder.glob(f"*_{kind}_states.pt"):
        if not (match := _PLAIN_FILE.fullmatch(path.name)):
            return None
        ranks[path] = int(match[3] or 0)
    return sorted(ranks, key=ranks.__getitem__)


def _from_runs(
    shapes: Mapping[str, Sequence[int]], runs: Sequence[Tensor], gaps: Sequence[int] = ()
) -> Iterator[tuple[str, Weight]]:
    """Cuts parameters out of tensors that follow one another. A gap may follow each parameter."""
    runs, start = [run.detach().reshape(-1) for run in runs], 0
    firsts = [0, *itertools.accumulate(map(len, runs))]
    for (name, shape), gap in zip(shapes.items(), gaps or itertools.repeat(0)):
        end = start + torch.Size(shape).numel()
        parts = [run[max(0, start - at) : max(0, end - at)] for run, at in zip(runs, firsts)]
        yield name, _weight(name, parts, shape)
        start = end + gap


def _from_stage_3(shapes: Shapes, saved: list[Any], folder: Path) -> Iterator[tuple[str, Weight]]:
    for index, group in enumerate(shapes):
        masters = [each["fp32_flat_groups"][index] for each in saved]
        masters, start = [mapped_copy(m, folder, rank) for rank, m in enumerate(masters)], 0
        for name, shape in group.items():
            end = start - torch.Size(shape).numel() // -len(masters)
            yield name, _weight(name, [master[start:end] for master in masters], shape)
            start = end


def _identity(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _shapes_by_value(groups: list[list[Tensor]], tensors: dict[str, Tensor]) -> Shapes:
    """Finds the parameters in master weights that stock saved without their names.

    A 16-bit parameter is its master, rounded. Of equal ones, the next in the model's order wins.
    """
    left, found = [name for name, each in tensors.items() if each.is_floating_point()], []
    for group in groups:
        shapes = {}
        for master in group:
            rest = master.detach().reshape(-1)
            while len(rest):
                for position, name in enumerate(left):  # noqa: B007
                    flat = tensors[name].reshape(-1)
                    head = rest[: len(flat)]
                    if len(flat) and all(
                        torch.equal(head[:end].to(flat.dtype), flat[:end]) for end in (8, None)
                    ):
                        break
                else:
                    return []  # The model's weights were changed after the last step.
                shapes[name], rest = tensors[name].shape, rest[len(flat) :]
                left = left[position + 1 :] + left[:position]
        found.append(shapes)
    return found


def _from_stages_0_to_2(
    model: dict[str, Any], saved: list[Any], tensors: dict[str, Tensor]
) -> Iterator[tuple[str, Weight]]:
    first, shapes = saved[0], model.get("param_shapes")
    if _PARTITIONS in first:
        groups = [list(each) for each in zip(*(rank[_PARTITIONS] for rank in saved))]
        if len(saved) < _rank_count(first):
            return
        if is_in_config(model.get("ds_config")) and STATE_KEY not in first["base_optimizer_state"]:
            return  # Stock's ZenFlow leaves its master weights transposed and out of date.
    else:
        groups = first.get("fp32_groups") or [[flat] for flat in first.get("fp32_groups_flat", ())]
    gaps = first.get("param_alignment_paddings") or itertools.repeat(())
    for group, runs, gap in zip(shapes or _shapes_by_value(groups, tensors), groups, gaps):
        yield from _from_runs(group, runs, gap)


def _rank_count(saved: dict[str, Any]) -> int:
    count = saved.get("partition_count", 1)
    return int(max(count) if isinstance(count, list) else count)


def _frozen_of_stage_3(models: list[Any]) -> Iterator[tuple[str, Weight]]:
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        yield name, _weight(name, [each["frozen_param_fragments"][name] for each in models], shape)


def _ties(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Maps each further name of a tensor to its first."""
    firsts: dict[object, str] = {}
    pairs = ((n, firsts.setdefault(_identity(t), n)) for n, t in tensors.items() if t.numel())
    return {name: first for name, first in pairs if name != first}


def read(folder: Path, *, exclude_frozen: bool) -> dict[str, Weight] | None:
    """Returns the weights and buffers in a tag's folder. Tied names share one Weight.

    It returns None if files are missing, or if the model is split by tensor, pipeline or expert.
    """
    model_files, optimizer_files = _files(folder, "model"), _files(folder, "optim")
    if not model_files or optimizer_files is None:
        return None
    model = _load(model_files[0])
    saved = [_load(path)["optimizer_state_dict"] for path in optimizer_files]
    is_stage_3 = model_files[0].name.startswith("zero_pp")
    if saved and "partition_count" in saved[0] and _rank_count(saved[0]) != len(saved):
        return None
    has_experts = any("autoep" in key and value for key, value in model.items() if type(key) is str)
    if model.get("module") is None or has_experts or (is_stage_3 and not saved):
        return None

    buffers = set(model["buffer_names"])
    tensors = {n: each for n, each in model["module"].items() if isinstance(each, Tensor)}
    if is_stage_3:  # The model's file has an empty tensor for each parameter.
        tensors = {n: each for n, each in tensors.items() if each.numel() or n in buffers}
    ties = {**_ties(tensors), **(model["shared_params"] if is_stage_3 else {})}
    tensors = {name: each for name, each in tensors.items() if name not in ties}
    weights = {name: _weight(name, [each], each.shape) for name, each in tensors.items()}
    if is_stage_3:
        if not exclude_frozen:
            weights.update(_frozen_of_stage_3([model, *map(_load, model_files[1:])]))
        masters = dict(_from_stage_3(model["param_shapes"], saved, folder))
    else:
        masters = dict(_from_stages_0_to_2(model, saved or [model["optimizer"] or {}], tensors))
    if exclude_frozen:
        if not (trained := {n for group in model["param_shapes"] or [masters] for n in group}):
            raise ValueError(
                f"{folder} does not record which parameters were frozen. Convert it without "
                "exclude_frozen_parameters."
            )
        weights = {name: each for name, each in weights.items() if name in trained | buffers}
    weights.update(masters)
    weights.update({name: weights[first] for name, first in ties.items() if first in weights})
    return {name: weights[name] for name in (*model["module"], *weights) if name in weights}
