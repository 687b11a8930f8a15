"""Shows ds_to_universal a ZeRO-3 checkpoint in the one form that it can read."""

from __future__ import annotations

import functools
import glob
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...native.abi import BLOCK_BYTES, BLOCK_VALUES, Rule
from ...native.optimizers import moments
from ..hook import is_release
from ..offload.checkpoints import mapped_copy
from ..patching import replace
from ..scripts import substitute_in_script
from . import layout, reading
from .loading import check_export

_SCRIPT = "deepspeed.checkpoint.ds_to_universal"
_FRAGMENT_NUMBER = r"\.([0-9]+)"  # what the converter adds to a path, to make a pattern of it
_OPTIMIZER_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")


@functools.lru_cache(maxsize=1)
def _check_once(folder: Path, versions: object) -> None:
    check_export(folder)


def _bring_from_disk(zero: dict[str, Any], folder: Path, rank: int) -> None:
    masters = zero["fp32_flat_groups"]
    for index, state in zero["optimizer_state_dict"]["state"].items():
        for name, value in state.items():
            if isinstance(value, Tensor) and not value.numel():
                state[name] = mapped_copy(masters[index], folder, rank, name)
    masters[:] = [mapped_copy(each, folder, rank) for each in masters]


def _unpack_moments(optimizer: object) -> None:
    """Turns 8-bit moments into float32, with the padding of their last block."""
    for state in optimizer["state"].values() if isinstance(optimizer, dict) else ():
        if (blocks := state.pop(moments.BLOCKS, None)) is not None:
            floats = moments.unpack(blocks, blocks.numel() // BLOCK_BYTES * BLOCK_VALUES)
            for name, each in zip(Rule.ADAM.moments, floats):
                state.setdefault(name, each)


def _join_sub_groups(zero: dict[str, Any], model_file: Path) -> None:
    """Puts all the values into the first sub-group."""
    masters, states = zero["fp32_flat_groups"], zero["optimizer_state_dict"]["state"]
    sizes = [
        sum(-(shape.numel() // -zero["partition_count"]) for shape in group.values())
        for group in reading.load(model_file, "cpu", mmap=True)["param_shapes"]
    ]
    masters[:] = [torch.cat([each[:size] for each, size in zip(masters, sizes)])]
    for name in states.get(0, {}).keys() & {"exp_avg", "exp_avg_sq"}:
        parts = [states[index].pop(name)[:size] for index, size in enumerate(sizes)]
        states[0][name] = torch.cat(parts)


class _ConverterTorch(reading.CarefulTorch):
    @staticmethod
    def load(file: Any, map_location: Any = None, **options: Any) -> Any:
        path = Path(file).absolute()
        if not (match := _OPTIMIZER_FILE.fullmatch(path.name)):
            return reading.load(file, map_location, **options)
        files = sorted(path.parent.glob("*zero_pp_rank_0_*_optim_states.pt"))
        versions = [reading.version_of(path.parent / n) for n in layout.state_files(path.parent)]
        _check_once(path.parent, tuple(versions))
        saved = reading.load(file, map_location, **options)
        zero = saved["optimizer_state_dict"]
        _unpack_moments(zero.get("base_optimizer_state"))
        if "fp32_flat_groups" in zero:
            _bring_from_disk(zero, path.parent, int(match[1]) * len(files) + int(match[2]))
            _unpack_moments(zero["optimizer_state_dict"])
            if is_release("<0.18") and len(zero["fp32_flat_groups"]) > 1:
                model_name = path.name.removeprefix("bf16_").replace("_optim_", "_model_")
                _join_sub_groups(zero, path.with_name(model_name))
        return saved


def _glob_names(pattern: str) -> list[str]:
    path = Path(pattern)
    return glob.glob(str(Path(glob.escape(str(path.parent)), path.name)))  # noqa: PTH207


def _compile(pattern: str) -> re.Pattern[str]:
    if pattern.endswith(_FRAGMENT_NUMBER):
        pattern = re.escape(pattern.removesuffix(_FRAGMENT_NUMBER)) + _FRAGMENT_NUMBER
    return re.compile(pattern)


def _stand_ins() -> dict[str, object]:
    if is_release(">=0.20.4"):
        return {"torch": _ConverterTorch()}
    return {
        "torch": _ConverterTorch(),
        # These releases read a folder's path as a pattern, which fails for any path on Windows.
        "glob": SimpleNamespace(glob=_glob_names),
        "re": SimpleNamespace(**{**vars(re), "compile": _compile}),
        # A spawned worker would run the script anew, without these.
        "ProcessPoolExecutor": ThreadPoolExecutor,
    }


def convert_any_state(module: ModuleType) -> None:
    """Gives the converter the tensors that were on disk. Before 0.18, it reads one sub-group."""
    if module.__name__ == "deepspeed.runtime.engine":
        substitute_in_script([_SCRIPT], **_stand_ins())
    elif module.__name__ == _SCRIPT:
        replace(module, **_stand_ins())
    elif hasattr(module, "torch"):
        replace(module, torch=_ConverterTorch())
