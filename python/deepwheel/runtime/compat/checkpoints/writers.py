"""Makes DeepSpeed's checkpoint writers write whole files, and work again after a failure."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from typing import Any

from ..patching import Function, swapped, wrap
from . import ranks

_FILE_WRITERS = ("TorchCheckpointEngine", "FastCheckpointEngine")


def writes_files(engine: Any) -> bool:
    """Whether the writer is DeepSpeed's own. Others, such as Nebula, commit by themselves."""
    return type(engine.checkpoint_engine).__name__ in _FILE_WRITERS


def _settings(engine: Any) -> dict[str, Any]:
    return getattr(engine._config, "checkpoint_config", {}).get("writer") or {}


def is_mock(engine: Any) -> bool:
    """Whether the writer only counts bytes. Its empty files must not replace a checkpoint."""
    return _settings(engine).get("type") == "MOCK"


def is_decoupled(engine: Any) -> bool:
    """Whether a thread may write the files. Some optimizers step outside the engine's step."""
    steps_early = getattr(engine, "zenflow", False) or getattr(engine, "super_offload", bool)()
    return bool(_settings(engine).get("decoupled")) and not steps_early


def write_whole_files(module: Any) -> None:
    """Gives each rank a writer of whole files, and the model to the ranks that the default does.

    Stock shares a file among ranks only with a patched torch, and under names that no load finds.
    Its decoupled writer is a process that one failure ends; `saving` uses a thread instead.
    """
    from deepspeed.runtime.model_checkpointing.data_parallel_writer_factory import (
        DataParallelWriterConfig,
    )

    def one_writer(**_: object) -> Any:
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        return DataParallelWriterConfig(
            world_size=1, rank=0, global_rank=ranks.own(), local_rank=local_rank, pure_dp=True
        )

    @wrap(module, "create_checkpoint_engine")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        config = copy.copy(given["config_params"])
        if not config or not (writer := config.checkpoint_config["writer"]):
            return original(**given)
        if writer["io_multiplier"] != 1 or (writer["data_parallel"] and ranks.count() > 1):
            module.logger.warning(
                "checkpoint.writer's data_parallel and io_multiplier have no effect, since no "
                "load reads a file that ranks have shared. One rank writes each file whole."
            )
        in_process = {**writer, "decoupled": False}
        config.checkpoint_config = {**config.checkpoint_config, "writer": in_process}
        with swapped(module, "create_data_parallel_writer_config", one_writer):
            engine = original(**{**given, "config_params": config, "optimize_dp_state": False})
        engine.is_data_parallel_writer = lambda rank: rank == 0
        return engine


def _abandon(writer: Any) -> None:
    """Closes a writer whose file will not be used, and keeps it from writing the rest later."""
    if handle := getattr(writer, "_dnvme_handle", None):
        with contextlib.suppress(OSError):
            handle.wait()
    with contextlib.suppress(OSError):
        if stream := getattr(writer, "_fp", None):
            stream.close()
        elif writer._aio_fd >= 0:
            os.close(writer._aio_fd)
    writer.__class__ = type(writer).__base__  # which has no __del__


def recover_from_failure(module: Any) -> None:
    """Frees the fast writer after a failed write. Stock refuses every later save."""
    from deepspeed.io import FastFileWriter

    @wrap(FastFileWriter, "_unaligned_drain")
    def _tail(original: Function, writer: Any, *args: Any) -> None:
        try:
            original(writer, *args)
        except BaseException:
            writer._aio_fd = -1  # It is closed first, and its number may be another file's by now.
            raise

    @wrap(module.FastCheckpointEngine, "save")
    def _save(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(engine, *args, **kwargs)
        except BaseException:
            writer, engine._writer._writer = engine._writer._writer, None
            if writer:
                _abandon(writer)
            raise
