"""Records a saved weight's shape, shard and format, and checks them against a layer's.

The note goes into the state dict's metadata, which safetensors drops. So it is also a tensor, the
record, except with default FP8: that state must load in stock DeepSpeed, which takes no other key.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from deepspeed import comm
from torch import Tensor

from ...native.minifloats import Format
from ...quantized import codec, portable
from .weights import Layout, has_other_quantizer, is_packed

Note = dict[str, Any]

KEY = "deepwheel_weight"  # in the metadata
SUFFIX = "_format"  # on the weight's key, for its record
_DEFAULT = {"exponent_bits": 4, "mantissa_bits": 3, "group_size": 512}
_LIKE_DEFAULT = {**_DEFAULT, "exponent_bits": 5, "mantissa_bits": 2}  # Its rows are as long.


def of_weight(weight: Tensor, layout: Layout) -> Note:
    note: Note = {"shape": list(layout.shape)}
    if layout.shards > 1:
        note["shard"] = [comm.get_rank(), layout.shards]
    if layout.config and not has_other_quantizer(weight):
        note.update(layout.format(weight)._asdict())
    return note


def of_layer(layer: Any) -> Note:
    layout = Layout.of(layer)
    is_whole = getattr(layer, "is_gathered", False)
    return of_weight(layer.weight, layout._replace(shards=1) if is_whole else layout)


def format_of(note: Note) -> Format:
    return Format(**{name: note[name] for name in Format._fields})


def record_of(note: Note) -> Tensor:
    numbers = (*format_of(note), *note.get("shard", (0, 1)), *note["shape"])
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def add_record(state: dict[str, Any], key: str, note: Note) -> None:
    """Adds the record of the weight under `key` to a state dict, if it needs one."""
    if "has_zero" in note and not _DEFAULT.items() <= note.items():
        state[key + SUFFIX] = record_of(note)


def from_record(record: Tensor) -> Note:
    if record.dtype != torch.int64 or record.shape not in ((8,), (9,)):
        raise ValueError(f"Its weight{SUFFIX} is damaged, or was cast. Save the weight again.")
    exponent_bits, mantissa_bits, has_zero, group_size, rank, ranks, *shape = record.tolist()
    format = Format(exponent_bits, mantissa_bits, bool(has_zero), group_size)
    return {"shape": shape, **({"shard": [rank, ranks]} if ranks > 1 else {}), **format._asdict()}


def _shows_two_mantissa_bits(packed: Tensor, format: Format) -> bool:
    """Whether 8-bit codes are plainly E5M2, and not E4M3.

    A code is as common as its step is wide. Only in E5M2 does the step double between the codes
    that end in 3 and in 5. In E4M3 the second is at most as common, give or take chance.
    """
    sample = codec.as_packed("it", packed, format).codes[:2048].cpu().flatten() & 0x7F
    counts = torch.bincount(sample, minlength=128)[8:120].view(-1, 8).sum(0).tolist()
    return bool(counts[5] > 1.1 * counts[3] + 3 * math.sqrt(counts[3] + counts[5]))


def of_saved(saved: Tensor, record: Tensor | None, metadata: dict[str, Any], own: Note) -> Note:
    """Returns what is known of a saved weight. `own` is the note of the layer that loads it."""
    if not is_packed(saved):
        return metadata.get(KEY, {})  # type: ignore[no-any-return]
    if record is not None and not record.is_meta:
        return from_record(record)
    # Stock's torch.save() and our older files have no record in any format.
    may_be_default = "version" not in metadata and _LIKE_DEFAULT.items() <= own.items()
    if may_be_default and not saved.is_meta and not _shows_two_mantissa_bits(saved, format_of(own)):
        raise ValueError(
            "It has no record of its format, as with the default E4M3, but the layer has E5M2. "
            "Build the layer with mantissa_bits=3. If you know it to be E5M2, add the "
            f"weight{SUFFIX} entry of the layer's own state_dict() to this one."
        )
    return metadata.get(KEY, {})  # type: ignore[no-any-return]


def check_fields(note: Note, own: Note) -> None:
    """Raises ValueError unless packed bytes with that note fit the layer whose note is `own`."""
    if "has_zero" not in own:
        raise ValueError("It is quantized, and the layer is not. Give it a QuantizationConfig.")
    for name in ("shape", *_DEFAULT):
        if note.get(name, own[name]) != own[name]:
            raise ValueError(
                f"It was saved with {name} {note[name]}, but the layer has {own[name]}. Build the "
                "layer with the settings that it was saved with."
            )


def check_scales(saved: Tensor, format: Format) -> None:
    scales = portable.scales_of(codec.as_packed("it", saved, format))
    if not saved.is_meta and bool(((scales < 0) | scales.isinf()).any()):
        raise ValueError(
            "Some of its scales are negative or infinite. It is damaged, or was quantized with "
            "other settings."
        )
