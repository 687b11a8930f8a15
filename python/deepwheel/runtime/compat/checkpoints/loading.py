"""Makes load_checkpoint() check the whole checkpoint before it changes any weight."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..patching import Function, wrap
from . import checksums, layout, ranks, reading, writers
from .saving import await_every_rank
from .workspace import recover

_TAGS_SHOWN = 20


def _tags_in(directory: Path) -> str:
    """Returns a sentence that names the tags, the newest first."""
    folders = []
    for name in layout.names_in(directory):
        with contextlib.suppress(OSError):
            if layout.has_model(folder := directory / name):
                folders.append((-folder.stat().st_mtime_ns, repr(name)))
    if not folders:
        if layout.has_model(directory):
            return f"It is itself a tag's folder: give its parent, and the tag {directory.name!r}."
        return "It holds none: check the path."
    names = [name for _, name in sorted(folders)]
    more = f" and {len(names) - _TAGS_SHOWN} more" if len(names) > _TAGS_SHOWN else ""
    return f"Its tags are {', '.join(names[:_TAGS_SHOWN])}{more}."


def _drop_writer_suffixes(folder: Path) -> None:
    """Renames the files that stock's fast writer names NAME-RANK.COUNT, which no load finds."""
    for name in layout.names_in(folder):
        if not (plain := folder / layout.without_writer(name)).exists():
            with contextlib.suppress(FileNotFoundError):  # Another rank was first.
                (folder / name).rename(plain)


@dataclass(frozen=True)
class _Listing:
    """What one rank sees of a checkpoint."""

    host: str
    files: dict[str, tuple[int, int]]  # each one's size and time
    save_id: str | None
    records: dict[str, checksums.Record]


def _list(directory: Path, tag: str, is_read: Callable[[str], bool]) -> _Listing:
    if (folder := directory / tag).is_dir():
        recover(folder)
        _drop_writer_suffixes(folder)
    if not (layout.has_model(folder) or (folder / layout.MANIFEST).exists()):
        raise FileNotFoundError(f"{directory} has no checkpoint {tag!r}. {_tags_in(directory)}")
    save_id, records = checksums.read_manifest(folder)
    names = filter(is_read, layout.state_files(folder))
    files = {name: reading.version_of(folder / name) for name in names}
    return _Listing(host=socket.gethostname(), files=files, save_id=save_id, records=records)


def _share_out(listings: list[_Listing]) -> list[list[str]]:
    """Gives each file to one of the ranks that see it, so that their loads are about even."""
    seen_by: dict[tuple[tuple[int, int], str], list[int]] = {}
    for rank, listing in enumerate(listings):
        for name, version in listing.files.items():
            seen_by.setdefault((version, name), []).append(rank)
    shares: list[list[str]] = [[] for _ in listings]
    totals = [0] * len(listings)
    for ((size, _), name), candidates in sorted(seen_by.items(), reverse=True):
        rank = min(candidates, key=totals.__getitem__)
        shares[rank].append(name)
        totals[rank] += size
    return shares


def _require_files(
    folder: Path, listings: list[_Listing], is_needed: Callable[[str], bool]
) -> None:
    saved = {name for listing in listings for name in listing.records if is_needed(name)}
    if missing := saved.difference(*(listing.files for listing in listings)):
        raise FileNotFoundError(
            f"{folder} lacks {', '.join(sorted(missing))}. Copy the whole folder. Below ZeRO-3, "
            "load_module_only=True needs only the model's files."
        )


def _require_one_save(folder: Path, ids: list[tuple[str, str | None]]) -> None:
    first = {save_id: name for name, save_id in reversed(ids) if save_id}
    if len(first) > 1:
        names = " and ".join(sorted(set(first.values())))
        raise checksums.DamagedCheckpointError(
            f"{folder} is a mix of checkpoints: different saves wrote {names}. Copy the whole "
            "folder again, or load an earlier checkpoint."
        )


def check_checkpoint(
    directory: Path,
    tag: str,
    is_read: Callable[[str], bool] = bool,
    is_needed: Callable[[str], bool] = bool,
    run: Callable[[Callable[[], Any]], list[Any]] = ranks.alone,
) -> None:
    """Raises unless the files that a load reads are there, whole, of one save and free of code."""
    folder, index = directory / tag, 0 if run is ranks.alone else ranks.own()
    listings: list[_Listing] = run(lambda: _list(directory, tag, is_read))
    _require_files(folder, listings, lambda name: is_read(name) and is_needed(name))
    own, shares = listings[index], _share_out(listings)

    def check_share() -> list[tuple[str, str | None]]:
        return [(n, reading.check(folder / n, own.records.get(n))) for n in shares[index]]

    ids = [pair for share in run(check_share) for pair in share]
    _require_one_save(folder, ids + [(layout.MANIFEST, each.save_id) for each in listings])
    for listing, share in zip(listings, shares):
        for name in share if listing.host == own.host else ():
            if own.files.get(name) == listing.files[name]:
                reading.note_as_checked(folder / name)


def _check_for(engine: Any, directory: Path, tag: str, given: dict[str, Any]) -> None:
    is_universal = engine.load_universal_checkpoint()
    is_stage_3 = engine.zero_optimization_partition_weights()
    is_sharded = hasattr(engine.optimizer, "dp_process_group") or engine.has_moe_layers
    reads_shards = is_stage_3 or is_universal or (is_sharded and not given.get("load_module_only"))
    is_trained = getattr(engine, "basic_optimizer", None) is not None
    needs_shards = is_trained and (is_stage_3 or given.get("load_optimizer_states", True))

    def is_read(name: str) -> bool:
        if name.startswith(f"{layout.UNIVERSAL}/"):
            return bool(is_universal)
        return layout.is_model_file(name) or bool(reads_shards and not is_universal)

    def is_needed(name: str) -> bool:
        return layout.is_model_file(name) or bool(needs_shards)

    # Where all ranks read the same files, they agree by themselves, and one may load alone.
    run = ranks.together if reads_shards else ranks.alone
    check_checkpoint(directory, tag, is_read, is_needed, run)


def check_export(folder: Path) -> None:
    """Checks a tag's folder for a reader of its weights, which can do without the optimizer."""
    check_checkpoint(folder.parent, folder.name, is_needed=layout.is_model_file)


def check_before_loading(module: Any) -> None:
    """Makes load_checkpoint() refuse a checkpoint that is missing, damaged or mixed."""
    signature = inspect.signature(module.DeepSpeedEngine.load_checkpoint)

    @wrap(module.DeepSpeedEngine, "load_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not writers.writes_files(engine):
            return original(engine, *args, **kwargs)
        given = signature.bind(engine, *args, **kwargs).arguments
        del given["self"]
        await_every_rank(engine)
        directory, tag = Path(given["load_dir"]), given.get("tag")
        if tag is None:
            latest = "latest_universal" if engine.load_universal_checkpoint() else "latest"
            if not (directory / latest).is_file():
                if any(layout.is_ours(each.name) for each in directory.glob("*/*_states.pt")):
                    hint = f"{directory} has no file {latest}, so give a tag. {_tags_in(directory)}"
                    logging.getLogger("DeepSpeed").warning(hint)
                return original(engine, **given)
            tag = layout.read_tag(directory / latest)
        _check_for(engine, directory, str(tag), given)
        return original(
            engine, **{**given, "load_dir": os.fspath(given["load_dir"]), "tag": str(tag)}
        )
