"""Keeps DeepSpeed's probes of the machine from starting programs or raising false alarms."""

from __future__ import annotations

import builtins
import logging
import os
import pickle
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from ..patching import Function, own_builtins, replace, require_mention, substitute_import, wrap


def skip_cpuinfo(module: ModuleType) -> None:
    """Replaces py-cpuinfo with a stub.

    It starts three programs, only so that DeepSpeed can warn of a fault on AMD that our ops lack.
    """
    substitute_import(module, "cpuinfo", SimpleNamespace(get_cpu_info=dict))


def _df(command: Sequence[str], **options: object) -> str:
    """Emulates `df -T PATH` with psutil. It gives only the two columns that DeepSpeed reads."""
    import psutil

    path = Path(command[-1]).resolve()
    mounts = [
        each for each in psutil.disk_partitions(all=True) if path.is_relative_to(each.mountpoint)
    ]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return f"Filesystem Type\n- {nearest.fstype if nearest else 'unknown'}\n"


def skip_df(module: ModuleType) -> None:
    """Answers the triton cache's NFS check with psutil. Stock runs `df` for it at import."""
    stand_in = SimpleNamespace(**{**vars(subprocess), "check_output": _df})
    substitute_import(module, "subprocess", stand_in)


def replace_triton_cache(module: ModuleType) -> None:
    """Makes the triton cache use os.replace.

    At exit, stock renames the new cache file over the old one, which fails on Windows.
    """
    replace(module, os=SimpleNamespace(**{**vars(os), "rename": os.replace}))


def _make_optional(manager: Any) -> None:
    @wrap(manager, "__init__")
    def _(original: Function, self: Any, key: str) -> None:
        try:
            original(self, key)
        except (OSError, RuntimeError):  # Path.home() raises the second if there is no home.
            self.file_path = None

    @wrap(manager, "load")
    def _(original: Function, self: Any) -> Any:
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            return original(self) if self.file_path else None

    @wrap(manager, "put")
    def _(original: Function, self: Any, table: object) -> None:
        if self.file_path and table:
            with suppress(OSError):
                # On Windows, the file lock would wait forever in a read-only folder.
                probe = Path(f"{self.file_path}.{os.getpid()}")
                probe.touch()
                probe.unlink()
                original(self, table)


def need_no_cache_folder(module: ModuleType) -> None:
    """Makes triton's autotuning cache, which is in the home folder, do nothing where it cannot be.

    The module uses the cache as it is imported, so the class is changed as soon as it is defined.
    """
    require_mention(module, "AutotuneCacheManager")

    def build_class(*args: Any, **kwargs: Any) -> Any:
        made = builtins.__build_class__(*args, **kwargs)
        if made.__name__ == "AutotuneCacheManager":
            _make_optional(made)
        return made

    own_builtins(module)["__build_class__"] = build_class


def has_nvidia_driver() -> bool:
    windows = Path(os.environ.get("SYSTEMROOT", "C:/Windows"), "System32", "nvcuda.dll")
    places = (windows, Path("/proc/driver/nvidia"), Path("/usr/lib/wsl/lib/libcuda.so.1"))
    return any(os.path.exists(place) for place in places)  # noqa: PTH110, which never raises


def accept_no_gpu(module: ModuleType) -> None:
    """Hides DeepSpeed's warning that it found no GPU, unless there is an NVIDIA driver."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Setting accelerator to CPU") or has_nvidia_driver()

    if module.accel_logger is not None:
        module.accel_logger.addFilter(is_news)
