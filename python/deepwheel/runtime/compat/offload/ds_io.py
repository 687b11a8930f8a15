"""Fixes for ds_io, DeepSpeed's disk benchmark."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from ..patching import Function, replace, wrap


def _create_random_file(filename: str, num_bytes: int) -> None:
    with Path(filename).open("wb") as file:
        for start in range(0, num_bytes, 1 << 20):
            file.write(os.urandom(min(1 << 20, num_bytes - start)))
        file.flush()
        os.fsync(file.fileno())  # Or the timed read would pay for this write.


def skip_dd(module: ModuleType) -> None:
    """Creates ds_io's input file in Python.

    ds_io --read makes its file with dd, which Windows lacks, and splits the path at spaces.
    """
    replace(module, create_file=_create_random_file)


class _Mapping(str):
    """A FOLDER:DEVICE argument that splits at its last colon, so the folder may have others."""

    def split(self, sep: str | None = None, maxsplit: Any = -1) -> list[str]:
        return self.rsplit(sep, 1)


def allow_drive_letters(module: ModuleType) -> None:
    """Lets ds_io take C:\\swap:0, where stock reads the drive letter as the folder."""

    @wrap(module, "refine_args")
    def _(original: Function, args: Any) -> Any:
        args.folder_to_device_mapping = [*map(_Mapping, args.folder_to_device_mapping)]
        return original(args)


def _keep_each_time(engine_class: type, verb: str) -> None:
    takes_loop = "loop_id" in inspect.signature(getattr(engine_class, verb)).parameters

    @wrap(engine_class, verb)
    def _(original: Function, engine: Any, args: object, task: int, loop: int) -> None:
        times, engine.ctxt["elapsed_sec"] = engine.ctxt["elapsed_sec"] or [], 0
        original(engine, args, task, *[loop] * takes_loop)
        engine.ctxt["elapsed_sec"] = [*times, engine.ctxt["elapsed_sec"]]


def repair_engines(module: Any) -> None:
    """Makes every `ds_io --engine` run.

    In stock, only the default one matches the signatures of its caller and of the writer.
    """
    from deepspeed.io import FastFileWriter, FastFileWriterConfig
    from deepspeed.nvme import torch_fastio_engine

    def writer(file_path: str, aio_handle: object, pinned_tensor: object) -> object:
        return FastFileWriter(file_path, FastFileWriterConfig(aio_handle, pinned_tensor))

    replace(torch_fastio_engine, FastFileWriter=writer)
    for each in (module.AIOBasic_Engine, module.TorchIO_Engine, module.Torch_FastIO_Engine):
        for verb in ("read", "write"):
            _keep_each_time(each, verb)
