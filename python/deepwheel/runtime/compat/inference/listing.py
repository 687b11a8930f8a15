"""Finds the files that the option `checkpoint` stands for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import layout
from ..config import parsing

LISTING = "ds_inference_config.json"
_IN_A_FOLDER = (
    LISTING,
    *("model.safetensors.index.json", "model.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin"),
    "mp_rank_00_model_states.pt",
)


class Files(NamedTuple):
    whole: list[Path]  # whose tensors are whole
    by_rank: list[list[Path]]  # of DeepSpeed's own layers, for each rank of tensor parallelism


def _in_folder(folder: Path) -> Path:
    if (latest := folder / "latest").is_file():
        folder /= layout.read_tag(latest)
    for name in _IN_A_FOLDER:
        if (folder / name).is_file():
            return folder / name
    raise ValueError(
        f"checkpoint is {folder}, which has none of {', '.join(_IN_A_FOLDER)}. For a checkpoint of "
        "ZeRO-3, run its zero_to_fp32.py first."
    )


def _find(name: str, *folders: str | Path) -> Path:
    places = [Path(folder, name).expanduser() for folder in folders]
    for path in places:
        if path.is_file():
            return path
    raise FileNotFoundError(f"checkpoint lists {name}, but there is no {places[0].absolute()}.")


def _listed(listing: Mapping[str, Any], base_dir: str, home: Path) -> Files:
    """A listing's files are in the base_dir, or else beside it, or else in the current folder."""
    folders = [each for each in (base_dir, listing.get("base_dir"), home, ".") if each]

    def paths(names: Any) -> list[Path]:
        is_one = isinstance(names, (str, os.PathLike))
        return [_find(name, *folders) for name in ([names] if is_one else names)]

    if "weight_map" in listing:  # transformers' index
        return Files([_find(name, home) for name in sorted({*listing["weight_map"].values()})], [])
    kind, names = str(listing.get("type", "ds_model")), listing.get("checkpoints")
    if kind.lower() not in ("ds_model", "bloom") or not names:
        raise ValueError(
            f"checkpoint has the type {kind} and lists {names or 'no files'}. It needs the type "
            '"ds_model", and the files of the model\'s state dict as "checkpoints".'
        )
    if not isinstance(names, Mapping) and listing.get("parallelization", "pp") == "pp":
        return Files(paths(names), [])
    whole, split = (
        (names.get("non_tp", ()), names["tp"]) if isinstance(names, Mapping) else ((), names)
    )
    size = int(listing.get("mp_size") or listing.get("tp_size") or len(split))
    return Files(paths(whole), [paths(split[rank::size]) for rank in range(size)])


def files_of(checkpoint: Any, base_dir: str) -> Files:
    """`checkpoint` is a listing, the path of one, a file of weights, or a folder with either."""
    if isinstance(checkpoint, Mapping):
        return _listed(checkpoint, base_dir, Path())
    path = Path(checkpoint).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"checkpoint is {path.absolute()}, which does not exist.")
    path = _in_folder(path) if path.is_dir() else path
    if path.suffix.lower() == ".json":
        return _listed(parsing.load(path)[0], base_dir, path.parent)
    return Files([path], [])
