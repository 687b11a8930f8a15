"""Writes and reads a model's adapters in PEFT's format. Neither needs PEFT."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import Tensor

from ..checkpoints import outputs
from .experts import STACKS
from .kinds import adapters_of, has_adapter, layers_of, trained_besides_adapters, unwrapped
from .saving import gathered, is_first_rank, wait_for_ranks
from .weights import is_transposed

_CONFIG, _WEIGHTS, _PICKLED = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_PREFIX, _FACTORS = "base_model.model.", (".lora_A.weight", ".lora_B.weight")
# With any of these, an adapter is more than the base plus a scaled B @ A.
_REFUSED = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base.


def _adapted(model: Any) -> dict[str, Any]:
    layers = {name: each for name, each in layers_of(model).items() if has_adapter(each)}
    if not layers or "" in layers:
        raise ValueError(
            f"{type(model).__name__} holds no LoRA layer with an adapter. Build the model under "
            "deepspeed.linear.Init with a lora_config."
        )
    return layers


def _peft_names(layers: dict[str, Any]) -> dict[str, str]:
    """Returns PEFT's name for each layer.

    PEFT wraps the module of a stack once for each of its parameters, the first innermost.
    """
    names = {}
    for name, layer in reversed(layers.items()):
        own = name.rpartition(".")[0] if isinstance(layer, STACKS) else name
        while _PREFIX + own in names:
            own += ".base_layer"
        names[_PREFIX + own] = name
    return {name: own for own, name in reversed(names.items())}


def _flattened(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns A and B as PEFT's matrices, in which the experts share the rank's dimension."""
    return (down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)) if down.dim() == 3 else (down, up)


def _stacked(down: Tensor, up: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return down.view(experts, -1, down.shape[1]), up.view(len(up), -1, experts).permute(2, 0, 1)


def _config_of(model: Any, layers: dict[str, Any], whole_modules: list[str]) -> dict[str, Any]:
    configs = {name: layer.lora_config for name, layer in layers.items()}
    first, stacks = (
        next(iter(configs.values())),
        {n for n in layers if isinstance(layers[n], STACKS)},
    )

    def exceptions(field: str) -> dict[str, Any]:
        values = {f"^{re.escape(name)}": getattr(each, field) for name, each in configs.items()}
        return {key: each for key, each in values.items() if each != getattr(first, field)}

    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": getattr(model, "name_or_path", None) or None,
        "auto_mapping": {
            "base_model_class": type(model).__name__,
            "parent_library": type(model).__module__,
        },
        "r": first.lora_r,
        "lora_alpha": first.lora_alpha,
        "rank_pattern": exceptions("lora_r"),
        "alpha_pattern": exceptions("lora_alpha"),
        "target_modules": [name for name in layers if name not in stacks],
        "modules_to_save": whole_modules or None,
        "fan_in_fan_out": any(is_transposed(layers[name]) for name in layers.keys() - stacks),
    }
    return {**config, "target_parameters": sorted(stacks)} if stacks else config


def save_peft_adapter(model: Any, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters, and any other trained parameters, as PEFT's save_pretrained() does.

    Under ZeRO-3 every rank must call it. The first rank writes.
    """
    from safetensors.torch import save_file

    model = unwrapped(model)
    layers = _adapted(model)
    tensors: dict[str, Tensor] = {}
    names = _peft_names(layers)
    for name, layer in layers.items():
        tensors.update(zip((names[name] + each for each in _FACTORS), adapters_of(layer)))
    whole_modules: list[str] = []
    for key in trained_besides_adapters(model):
        owner, _, own = key.rpartition(".")
        if owner in layers:  # its bias
            tensors[f"{_PREFIX}{owner}.base_layer.{own}"] = model.get_parameter(key)
        elif not owner or layers_of(model.get_submodule(owner)):
            tensors[_PREFIX + key] = model.get_parameter(key)
        elif owner not in whole_modules:
            whole_modules.append(owner)
            module = model.get_submodule(owner)
            tensors.update(module.state_dict(prefix=f"{_PREFIX}{owner}.", keep_vars=True))
    state = gathered(tensors)
    try:
        if is_first_rank():
            for name in names.values():
                keys = [name + each for each in _FACTORS]
                state.update(zip(keys, _flattened(*map(state.pop, keys))))
            dense = torch.contiguous_format
            state = {
                key: each.to("cpu", copy=True, memory_format=dense) for key, each in state.items()
            }
            config = json.dumps(_config_of(model, layers, whole_modules), indent=2)
            with outputs._writing_into(Path(folder), _PICKLED.__eq__) as staged:
                save_file(state, staged / _WEIGHTS, {"format": "pt"})
                (staged / _CONFIG).write_text(config, encoding="utf-8")
    finally:
        wait_for_ranks(tensors.values())


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    from safetensors import SafetensorError
    from safetensors.torch import load

    if not (folder / _CONFIG).is_file():
        raise FileNotFoundError(
            f"{folder} has no {_CONFIG}. Name the folder that PEFT's save_pretrained() wrote, or "
            "that huggingface_hub.snapshot_download() returns."
        )
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        if (folder / _PICKLED).exists() and not (folder / _WEIGHTS).exists():
            return config, torch.load(folder / _PICKLED, "cpu", weights_only=True)
        return config, load((folder / _WEIGHTS).read_bytes())
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"The adapter in {folder} is damaged: {error}. Copy it again.") from error


def _check_plain(config: dict[str, Any]) -> None:
    refused = [
        key for key in config if config[key] and (key in _REFUSED or key.endswith("_config"))
    ]
    refused = [key for key in refused if key not in ("eva_config", "runtime_config")]
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(
            f"The adapter has {refused[0]}={config.get(refused[0])!r}, so it is not plain LoRA. "
            "Load it with PEFT, which runs over a model from Init(quant_config=...)."
        )


def _matches(pattern: str, name: str) -> bool:
    return bool(re.match(rf"(.*\.)?({pattern})$", name))


def _fitted(name: str, layer: Any, saved: list[Tensor], config: dict[str, Any]) -> list[Tensor]:
    """Returns a saved A and B with the layer's dimensions and scale, but their own rank."""
    (*experts, rank, inputs), (*_, outputs, _) = (
        getattr(each, "ds_shape", each.shape) for each in adapters_of(layer)
    )
    down, up = saved
    count = experts[0] if experts else 1
    if (down.shape, up.shape) != ((len(down), inputs), (outputs, len(down))) or len(down) % count:
        raise ValueError(
            f"The adapter of {name} has shapes {tuple(down.shape)} and {tuple(up.shape)}, but the "
            f"layer has {inputs} inputs and {outputs} outputs. It was made for another model."
        )
    down, up = _stacked(down, up, count) if experts else saved
    if (own := down.shape[-2]) > rank:
        raise ValueError(f"The adapter of {name} has rank {own}. Raise lora_r from {rank} to that.")
    alphas = (
        each for key, each in (config.get("alpha_pattern") or {}).items() if _matches(key, name)
    )
    scale = next(alphas, config["lora_alpha"]) / (own**0.5 if config.get("use_rslora") else own)
    return [down, up.float() * (scale / layer.lora_scaling_factor)]


def _assignments(
    model: Any, config: dict[str, Any], state: dict[str, Tensor]
) -> Iterator[tuple[Any, Tensor]]:
    """Yields each parameter with the values for its leading corner, and takes them from `state`."""
    layers, patterns = _adapted(model), config.get("target_parameters") or ()
    used = {
        name: layer
        for name, layer in layers.items()
        if not isinstance(layer, STACKS) or any(_matches(re.escape(p), name) for p in patterns)
    }
    names = _peft_names(used)
    for name, layer in layers.items():
        keys = [names.get(name, "") + each for each in _FACTORS]
        if all(key in state for key in keys):
            yield from zip(
                adapters_of(layer), _fitted(name, layer, [*map(state.pop, keys)], config)
            )
    own = model.state_dict(keep_vars=True)
    for key in [*state]:
        if re.search(r"\.(modules_to_save|original_module)\.", key):
            del state[key]  # With bias="all", PEFT repeats a head's bias under its wrapper's names.
            continue
        name = key.removeprefix(_PREFIX).replace(".base_layer.", ".")
        if name in own and name.removesuffix(".weight") not in layers_of(model):
            if state[key].shape != (shape := getattr(own[name], "ds_shape", own[name].shape)):
                raise ValueError(
                    f"The adapter's {name} has shape {tuple(state[key].shape)}, but the model's "
                    f"has {tuple(shape)}. Build the model with the adapter's labels or vocabulary."
                )
            yield own[name], state.pop(key)


@torch.no_grad()
def load_peft_adapter(model: Any, folder: str | os.PathLike[str]) -> None:
    """Replaces a model's adapters with one that PEFT saved. On an error the model is unchanged.

    Its rank may be lower than lora_r, and it may leave layers out. Every rank must call it.
    """
    model, (config, state) = unwrapped(model), _read(Path(folder))
    _check_plain(config)
    assignments = [*_assignments(model, config, state)]
    if state:
        raise ValueError(
            f"The model has no place for the adapter's {min(state).removeprefix(_PREFIX)}. If that "
            "is a linear layer, add it to target_mods. If not, load the adapter with PEFT."
        )
    for layer in _adapted(model).values():
        with GatheredParameters(adapters_of(layer)[1:], modifier_rank=0):
            layer.lora_weight_2.weight.zero_()
    for tensor, values in assignments:
        with GatheredParameters([tensor], modifier_rank=0):
            tensor[tuple(map(slice, values.shape))].copy_(values)
