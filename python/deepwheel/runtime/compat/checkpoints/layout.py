"""Knows which files in a checkpoint's folder are DeepSpeed's, and which are an app's."""

from __future__ import annotations

import codecs
import locale
import re
from pathlib import Path

MANIFEST = "deepwheel_checksums.json"
SWAP_COPIES = "offloaded_tensors"
UNIVERSAL = "zero"  # the folder of a universal checkpoint's weights

_RANK = r"(?:(?:bf16_)?zero_pp_rank_\d+_|(?:layer_\d+_)?expert_\d+_|expp_rank_\d+_)?mp_rank_\d+_?"
_PIPELINE_LAYER = r"layer_\d+(?:-\w+_\d+)*-"
# Stock's fast writer can add its rank and the number of writers.
_STATES = re.compile(rf"((?:{_RANK}|{_PIPELINE_LAYER})(model|optim)_states\.pt)(-\d+\.\d+)?")


def is_model_file(name: str) -> bool:
    return bool((match := _STATES.fullmatch(name)) and match[2] == "model")


def is_ours(name: str) -> bool:
    """Whether a save writes entries of this name in a tag's folder."""
    return name in (MANIFEST, SWAP_COPIES) or bool(_STATES.fullmatch(name))


def without_writer(name: str) -> str:
    """Returns the name under which load_checkpoint() looks for a file."""
    return match[1] if (match := _STATES.fullmatch(name)) else name


def names_in(folder: Path) -> list[str]:
    return sorted(each.name for each in folder.iterdir()) if folder.is_dir() else []


def state_files(folder: Path) -> list[str]:
    """Returns the files that a load may read, as paths from the tag's folder."""
    top = [name for name in names_in(folder) if _STATES.fullmatch(name)]
    deeper = (*(folder / SWAP_COPIES).rglob("*.swp"), *(folder / UNIVERSAL).rglob("*.pt"))
    return top + sorted(each.relative_to(folder).as_posix() for each in deeper)


def has_model(folder: Path) -> bool:
    return any(map(is_model_file, names_in(folder)))


def encode_tag(tag: str) -> bytes:
    """Returns what `latest` holds. DeepSpeed reads it in the system's code page."""
    return tag.encode(locale.getpreferredencoding(False))


def read_tag(latest: Path) -> str:
    text = latest.read_bytes().removeprefix(codecs.BOM_UTF8)
    return text.decode(locale.getpreferredencoding(False), "replace").strip()
