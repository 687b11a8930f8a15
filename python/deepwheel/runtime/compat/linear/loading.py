"""Saves and loads the state dicts of quantized and LoRA layers.

The tensors are in DeepSpeed's layout, and notes.py records what their bytes mean.
"""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...quantized import codec
from ..patching import Function, replace, wrap
from . import notes, where_ours
from .weights import Layout, has_other_quantizer, is_packed, set_weight


def _local_shard(saved: Tensor, note: notes.Note, layer: Any) -> Tensor:
    """Returns this rank's shard of a saved tensor, which is the whole weight or that shard."""
    layout, own = Layout.of(layer), notes.of_layer(layer)
    whole: tuple[int, ...] = layout.shape
    local = layout.local_shape
    if is_packed(saved):
        notes.check_fields(note, own)
        notes.check_scales(saved, layout.format())
        whole, local = (
            codec.shape_for(math.prod(each), layout.format()) for each in (whole, local)
        )
    elif not saved.is_floating_point():
        raise ValueError(f"It is {saved.dtype}, but must hold floats or packed uint8.")

    is_noted_whole = "shard" not in note
    if saved.shape == local and not is_noted_whole and note["shard"] == own.get("shard"):
        return saved
    is_flat = saved.shape == (layout.size,) and not is_packed(saved)
    if is_noted_whole and (saved.shape == whole or is_flat):
        return layout.share_of(saved.reshape(whole))
    if not is_noted_whole or (layout.shards > 1 and saved.shape == local):
        raise ValueError(
            "It is one rank's shard, and not known to be this one's. Load a whole weight, such as "
            "engine.save_checkpoint() writes, or the state_dict() that this rank saved."
        )
    raise ValueError(f"It has shape {tuple(saved.shape)}, but the layer needs {whole}.")


def _load_weight(layer: Any, saved: Tensor, note: notes.Note, metadata: dict[str, Any]) -> None:
    old = layer.weight
    if hasattr(old, "ds_id") and not old.numel():  # ZeRO-3 copies each rank's bytes in by itself.
        if is_packed(saved):
            notes.check_fields(note, notes.of_layer(layer))
            old.quantizer.has_zero = note.get("has_zero", old.quantizer.has_zero)
        return
    share = _local_shard(saved.detach(), note, layer)
    is_assigned = metadata.get("assign_to_params_buffers") or old.is_meta
    is_offloaded = getattr(old, "ds_offload", False)
    share = share if is_assigned and not is_offloaded else share.to(old.device)
    if share.dtype == torch.float64:
        share = share.float()
    layout = Layout.of(layer)
    if not is_assigned and layout.config is None:
        layout = layout._replace(dtype=old.dtype)
    new: Any = layout.parameter(share, note.get("has_zero"))
    if not is_assigned and (type(old), old.dtype, old.shape) == (type(new), new.dtype, new.shape):
        old.data.copy_(new)  # in place, since the engine holds references to the parameter
        if is_packed(new):
            old.quantizer.has_zero = new.quantizer.has_zero
    else:
        if not is_assigned and new.data_ptr() == saved.data_ptr():
            new.data = new.data.clone()
        set_weight(layer, new)


def _load(
    layer: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
) -> None:
    key, layout = f"{prefix}weight", Layout.of(layer)
    saved = state_dict.get(key)
    is_plain = (layout.config is None and layout.shards == 1) or has_other_quantizer(layer.weight)
    state_dict = dict(state_dict)
    record = state_dict.pop(key + notes.SUFFIX, None)
    if isinstance(saved, Tensor) and (not is_plain or record is not None):
        try:
            note = notes.of_saved(saved, record, metadata, notes.of_layer(layer))
            _load_weight(layer, saved, note, metadata)
        except ValueError as error:
            *_, errors = rest
            errors.append(f"Cannot load {key}. {error}")
        if layer.weight.numel():
            state_dict[key] = layer.weight  # makes torch's own copy a no-op
    nn.Module._load_from_state_dict(layer, state_dict, prefix, metadata, *rest)


def use_notes(kind: type, load: Function = _load) -> None:
    """Makes a class of layers save a note with its weight, and load any weight that fits."""
    replace(kind, _load_from_state_dict=load)

    @wrap(kind, "_save_to_state_dict")
    def _(original: Function, layer: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        original(layer, destination, prefix, keep_vars)
        note = notes.of_layer(layer)
        notes.add_record(destination, f"{prefix}weight", note)
        if hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})[notes.KEY] = note


def is_target(name: str, lora_config: Any) -> bool:
    """Whether the config's target_mods selects the module with this name."""
    targets = lora_config.target_mods
    return any(each in f"{name}." for each in ([targets] if isinstance(targets, str) else targets))


@where_ours
def load_any_weight(module: ModuleType) -> None:
    """Lets quantized and LoRA layers load float or quantized weights, whole or sharded.

    Stock cannot load floats into a quantized layer, and turns trained LoRA layers off on loading.
    """

    def load_lora(layer: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(f"{prefix}weight")
        is_undecided = not layer._initialized and not layer.disabled
        is_plain = isinstance(saved, Tensor) and not is_packed(saved)
        if is_undecided and is_plain and not is_target(prefix[:-1], layer.lora_config):
            with torch.device(layer.weight.device):
                layer.disable()
        _load(layer, state_dict, prefix, *rest)

    use_notes(module.QuantizedLinear)
    if hasattr(module.LoRAOptimizedLinear, "init_lora"):  # early_lora.py has the layer before it.
        use_notes(module.LoRAOptimizedLinear, load_lora)
