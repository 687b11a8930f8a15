"""Makes zero_to_fp32 and ds_to_universal replace an earlier output only when theirs is whole."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...native import interrupts
from ..patching import Function, swapped, wrap
from ..scripts import change_script
from . import durable, layout
from .transaction import SaveError, explaining
from .workspace import Workspace, replacing

_EXPORTER, _CONVERTER = "deepspeed.utils.zero_to_fp32", "deepspeed.checkpoint.ds_to_universal"
_SHARD = r"(?:-\d{5,}-of-\d{5,})?"
_PICKLES = rf"pytorch_model{_SHARD}\.bin(?:\.index\.json)?"
_SAFETENSORS = rf"model{_SHARD}\.safetensors(?:\.index\.json)?"


@contextlib.contextmanager
def _writing_into(folder: Path, is_stale: Callable[[str], object]) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, its files go in place of the stale ones."""
    workspace = Workspace(folder.resolve(), is_inside=True)
    try:
        with explaining(folder):
            workspace.open(patience=math.inf)  # Some programs export on every rank.
            workspace.make_staged_folder()
            yield workspace.staged
            for path in filter(Path.is_file, workspace.staged.rglob("*")):
                if not os.access(path, os.W_OK):  # It is a copy of a read-only input.
                    path.chmod(path.stat().st_mode | stat.S_IWUSR)
                durable.sync_file(path)
            with interrupts.deferred():
                workspace.publish_folder(is_stale)
    except SaveError as error:
        if isinstance(error.__cause__, FileNotFoundError):  # It is the input that is missing.
            raise error.__cause__ from None
        raise
    finally:
        workspace.close()


def exporter_of(module: Any) -> str:
    """Returns the name of the function in zero_to_fp32 that writes the files."""
    newer = "convert_zero_checkpoint_to_state_dict"
    return newer if hasattr(module, newer) else "convert_zero_checkpoint_to_fp32_state_dict"


def _export_atomically(module: Any) -> None:
    # From 0.20.3 it removes an earlier export in the other format too. The module may be a copy.
    stock = inspect.unwrap(getattr(module, exporter_of(module)))
    removes_both = "scandir" in stock.__code__.co_names

    @wrap(module, exporter_of(module))
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if "output_file" in given:
            if (file := Path(given["output_file"]).resolve()).exists() and not file.is_file():
                return original(**given)  # A device or a pipe must not be replaced.
            with _writing_into(file.parent, lambda name: False) as staged:
                return original(**{**given, "output_file": str(staged / file.name)})
        stale = _SAFETENSORS if given.get("safe_serialization") else _PICKLES
        pattern = re.compile(f"{_PICKLES}|{_SAFETENSORS}" if removes_both else stale)
        with _writing_into(Path(given["output_dir"]), pattern.fullmatch) as staged:
            return original(**{**given, "output_dir": str(staged)})


def _convert(run: Function, args: Any) -> None:
    source, folder = Path(args.input_folder).resolve(), Path(args.output_folder).absolute()
    folder = folder.resolve() if folder.name == ".." else folder
    latest = folder.with_name("latest_universal")
    replaced = {folder.resolve() / name for name in (layout.UNIVERSAL, "tmp")}
    if inside := replaced & {source, *source.parents}:
        raise ValueError(
            f"The input {source} is inside {inside.pop()}, which a conversion replaces. Choose "
            "another output folder."
        )
    is_in_place = folder.resolve() == source
    with _writing_into(folder, lambda name: layout.is_model_file(name) and not is_in_place) as new:
        (args := copy.copy(args)).output_folder = str(new)
        run(args)
    with explaining(latest), replacing(latest) as path:
        path.write_bytes(layout.encode_tag(folder.name))


def _convert_atomically(module: Any) -> None:
    if inspect.signature(module.main).parameters:
        wrap(module, "main")(_convert)
        return

    @wrap(module, "main")
    def _(original: Function) -> None:
        def run(args: Any) -> None:
            with swapped(module, "parse_arguments", lambda: args):
                original()

        _convert(run, module.parse_arguments())

    if module.__name__ == "__main__":  # Before 0.14.1, the unchanged main() is already running.
        sys.exit(module.main())


def replace_whole(module: Any) -> None:
    """Changes either converter, as a module or as the program."""
    if module.__name__ == _EXPORTER:
        _export_atomically(module)
    elif module.__name__ == _CONVERTER:
        _convert_atomically(module)
    else:
        change_script(_EXPORTER, "parse_model_states", _export_atomically)
        change_script(_CONVERTER, "extract_zero_shards", _convert_atomically)
