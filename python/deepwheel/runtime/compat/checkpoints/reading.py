"""Gives DeepSpeed a torch.load that checks a file for damage, and runs no code from it."""

from __future__ import annotations

import contextlib
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..patching import Function, replace, swapped, wrap
from ..scripts import substitute_in_script
from . import checksums, durable, unpickling

_SCRIPTS = ("deepspeed.utils.zero_to_fp32", "deepspeed.checkpoint.ds_to_universal")
_OPTIMIZER_MODULES = ("base_optimizer", "bf16_optimizer", "zero.stage_1_and_2", "zero.stage3")

_checked: dict[Path, tuple[int, int]] = {}  # Converters open one file many times.


def version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def note_as_checked(path: Path) -> None:
    _checked[path.absolute()] = version_of(path)


def check(path: Path, record: checksums.Record | None = None) -> str | None:
    """Raises if a file is damaged or holds code. Returns the id of its save, if it names one."""
    save_id = checksums.check(path, record)
    if path.suffix != ".swp":
        unpickling.check_names(path)
    note_as_checked(path)
    return save_id


def load(file: Any, map_location: Any = None, **options: Any) -> Any:
    """Loads a file of torch.save, whatever `weights_only` says."""
    path = Path(file)
    options.pop("weights_only", None)
    if path.suffix == ".safetensors":
        return torch.load(file, map_location, weights_only=True)
    if _checked.get(path.absolute()) != version_of(path):
        check(path)
    if not checksums.is_zip(path):
        options.pop("mmap", None)  # which torch offers only for zip files
    return unpickling.load(path, map_location, **options)


class CarefulTorch:
    """Stands in for torch in a module that reads or writes checkpoints."""

    load = staticmethod(load)

    @staticmethod
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Writes through Python, which says why a write failed, and takes any name on Windows."""
        opened = durable.EagerFile(Path(f)) if isinstance(f, str) else contextlib.nullcontext(f)
        with opened as stream:
            torch.save(obj, stream, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _guard_the_optimizers(module: Any) -> None:
    """They read a universal checkpoint themselves, and are too hot to keep a stand-in for torch."""

    @wrap(module.DeepSpeedEngine, "_load_zero_checkpoint")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for name in _OPTIMIZER_MODULES:
                if found := sys.modules.get(f"deepspeed.runtime.{name}"):
                    stack.enter_context(swapped(found, "torch", CarefulTorch()))
            return original(*args, **kwargs)


def _guard_the_key_reader(reader: Any) -> None:
    """The converter of expert checkpoints has an unpickler of its own."""

    @wrap(reader, "find_class")
    def _(original: Function, unpickler: object, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("The converter then reads the file with load().")


def load_no_code(module: ModuleType) -> None:
    """Replaces torch.load in a module, and in the script that is being run."""
    if module.__name__ == "deepspeed.runtime.engine":
        _guard_the_optimizers(module)
        substitute_in_script(_SCRIPTS, torch=CarefulTorch())
        return
    if hasattr(module, "torch"):
        replace(module, torch=CarefulTorch())
    if reader := getattr(module, "_StubTensorUnpickler", None):
        _guard_the_key_reader(reader)
