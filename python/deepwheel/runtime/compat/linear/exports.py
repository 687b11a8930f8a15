"""Adds merge_lora() and the exchange of adapters with PEFT to deepspeed.linear."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from . import experts, plain, views, where_ours
from .kinds import layers_of, unwrapped
from .merging import merged_weight, plain_layer
from .peft_format import load_peft_adapter, save_peft_adapter


def make_experts_plain(owner: torch.nn.Module) -> None:
    """Turns a module's stacks of experts back into float parameters."""
    for name in [name for name, each in owner.named_children() if isinstance(each, experts.STACKS)]:
        weight = torch.nn.Parameter(merged_weight(owner._modules.pop(name)), requires_grad=False)
        setattr(owner, name, weight)
    experts.disconnect(owner)
    views.disconnect(owner)


def merge_lora(model: Any) -> Any:
    """Replaces each LoRA or quantized layer with a plain float one, and returns the model.

    With a sharded base, every rank must call it.
    """
    model = unwrapped(model)
    if not (names := [*layers_of(model)]):
        raise ValueError(f"{type(model).__name__} has no layer of deepspeed.linear to merge.")
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        raise ValueError(
            "ZeRO-3 has partitioned this model, so it cannot be merged in place. Call "
            "save_pretrained() or Trainer's save_model(), which merge it, and load that folder."
        )
    if names == [""]:
        return plain_layer(model)
    for name in names:
        path, _, child = name.rpartition(".")
        owner = model.get_submodule(path)
        if (layer := owner._modules.get(child)) is None or not layers_of(layer):
            continue  # It was merged under another name, or with its owner's other experts.
        if isinstance(layer, experts.STACKS):
            make_experts_plain(owner)
        else:
            merged = vars(layer).get("_merged") or plain_layer(layer)
            vars(layer)["_merged"] = merged  # for the layer's other owners
            setattr(owner, child, merged)
    views.disconnect(model)
    plain.disconnect(model)
    return model


@where_ours
def add_functions(module: ModuleType) -> None:
    """Gives the package the functions that docs/lora.md describes."""
    if hasattr(module, "__path__"):
        for each in (merge_lora, save_peft_adapter, load_peft_adapter):
            setattr(module, each.__name__, each)
