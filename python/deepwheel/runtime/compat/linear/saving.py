"""Makes save_pretrained() write merged float weights, with the file of their parts beside them."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import Tensor

from ...native import memory
from ..checkpoints import outputs
from ..patching import Function
from . import notes, unmerged
from .experts import STACKS
from .kinds import ADAPTERS, has_adapter, layers_of
from .merging import merged, merged_weight, own_factors
from .weights import Layout, as_matrix, has_other_quantizer

State = dict[str, Tensor]

PART_BYTES = 1 << 28  # of merged weights at a time, unless one block of the model has more
_BLOCK = re.compile(r".*?\.\d+\.")


def is_first_rank() -> bool:
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


def gathered(tensors: State) -> State:
    """Gives the first rank whole copies of what ZeRO-3 has partitioned. Every rank must call it."""
    wholes: dict[Tensor, Tensor] = {}
    for each in tensors.values():
        if hasattr(each, "ds_id") and each not in wholes:
            with GatheredParameters([each]):
                wholes[each] = each.data.to("cpu", copy=True) if is_first_rank() else each.data[:0]
    return {key: wholes.get(each, each).data for key, each in tensors.items()}


def wait_for_ranks(tensors: Iterable[Tensor]) -> None:
    if any(hasattr(each, "ds_id") for each in tensors):
        comm.barrier()


def _sharded(layers: dict[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in layers.items() if "shard" in notes.of_layer(each)}


def _whole_state(model: Any, layers: dict[str, Any], given: State | None) -> State:
    state = gathered(model.state_dict(keep_vars=True)) if given is None else dict(given)
    for name, layer in _sharded(layers).items():
        whole = Layout.of(layer).joined(
            layer.weight.data.to(get_accelerator().current_device_name())
        )
        if is_first_rank():
            state[f"{name}.weight"] = whole.cpu()
    return state


def _parts(state: State, layers: dict[str, Any]) -> Iterator[list[str]]:
    """Splits the plain model's keys between blocks, where transformers fuses and ties nothing."""
    blocks: dict[str, list[str]] = {"": []}
    for key in state:
        if not key.endswith((*ADAPTERS, f"weight{notes.SUFFIX}")):
            blocks.setdefault(block[0] if (block := _BLOCK.match(key)) else "", []).append(key)
    part: list[str] = []
    size = 0
    for keys in blocks.values():
        inside = (layers.get(key.removesuffix(".weight")) for key in keys)
        added = sum(Layout.of(each).size * each.dtype.itemsize for each in inside if each)
        if size and size + added > PART_BYTES:
            yield part
            part, size = [], 0
        part, size = part + keys, size + added
    yield part


def _plain(keys: list[str], state: State, layers: dict[str, Any]) -> State:
    plain = {}
    for key in keys:
        if (layer := layers.get(name := key.removesuffix(".weight"))) is None:
            plain[key] = state[key]
        elif has_other_quantizer(layer.weight):
            plain[key] = merged_weight(layer).cpu()
        else:
            adapters = [state[f"{name}.{each}"] for each in ADAPTERS if has_adapter(layer)]
            base, factors = as_matrix(layer, state[key]), own_factors(layer, adapters)
            weight = merged(base, factors, Layout.of(layer).shape, layer.dtype)
            plain[name if isinstance(layer, STACKS) else key] = weight.cpu()
    return plain


def _write_in_parts(save: Function, folder: Path, parts: Iterable[State]) -> None:
    """Lets transformers write each part as if it were the model, and then indexes the files."""
    files: list[Path] = []
    size = 0
    for part in parts:
        size += sum({each.data_ptr(): each.nbytes for each in part.values()}.values())
        save(state_dict=part)
        part.clear()
        memory.give_back()
        for path in sorted(folder.glob("model*.safetensors")):
            files.append(path.rename(folder / f"part-{len(files)}"))
    names = {}
    for number, path in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with unmerged.open_tensors(path.rename(folder / name)) as file:
            names.update(dict.fromkeys(file.keys(), name))
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": names}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index, encoding="utf-8")


def _write(save: Function, model: Any, state: State, options: dict[str, Any]) -> None:
    layers, variant = layers_of(model), options.get("variant")
    for name, layer in layers.items():
        for key in ("weight", *(ADAPTERS if has_adapter(layer) else ())):
            if not state.get(f"{name}.{key}", torch.empty(0, device="cpu")).numel():
                raise ValueError(
                    f"The state_dict has no values for {name}.{key}, which merging needs. Call "
                    "save_pretrained() on every rank, without state_dict."
                )
    tag = rf"\.{re.escape(variant)}" if variant else ""
    stale = rf"(pytorch_)?model({tag})?(-\d+-of-\d+)?\.(bin|safetensors)(\.index{tag}\.json)?"
    is_stale = re.compile(stale).fullmatch

    def is_replaced(name: str) -> bool:
        return bool(is_stale(name)) and (not variant or f".{variant}" in name)

    with outputs._writing_into(Path(options["save_directory"]), is_replaced) as staged:

        def save_staged(state_dict: State) -> None:
            save(model, **{**options, "save_directory": str(staged), "state_dict": state_dict})

        parts = [*_parts(state, layers)]
        if len(parts) == 1 or variant or options.get("safe_serialization") is False:
            save_staged(_plain([key for part in parts for key in part], state, layers))
        else:
            _write_in_parts(save_staged, staged, (_plain(each, state, layers) for each in parts))
        unmerged.write(staged / unmerged.file_name(variant), model, layers, state)


def save_pretrained(save: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of transformers' `save`."""
    layers = layers_of(model)
    _, *given = inspect.signature(save).bind(model, *args, **kwargs).arguments.items()
    options = dict(given)
    options.update(options.pop("kwargs", {}))
    state, is_main = options.get("state_dict"), options.get("is_main_process", True)
    # With PEFT's adapters it writes only those. Trainer passes {} to write only the config.
    if not layers or getattr(model, "_hf_peft_config_loaded", False) or state == {}:
        return save(model, *args, **kwargs)
    for option, remedy in (
        ("push_to_hub", "call model.push_to_hub()"),
        ("distributed_checkpoint", "leave it out"),
    ):
        if options.get(option):
            raise ValueError(f"{option} cannot merge deepspeed.linear's layers, so {remedy}.")

    # accelerate gives the first rank a whole state, and the others None.
    is_gathered = state is not None or ("state_dict" in options and not is_main)
    is_sharded = bool(_sharded(layers))
    if is_gathered and not is_main and not is_sharded:
        return None
    whole = _whole_state(model, layers, (state or {}) if is_gathered else None)
    try:
        if is_main and is_first_rank():
            _write(save, model, whole, options)
    finally:
        if is_sharded:
            comm.barrier()
        elif not is_gathered:
            wait_for_ranks(model.parameters())
    return None
