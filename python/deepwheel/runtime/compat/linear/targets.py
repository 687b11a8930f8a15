"""Chooses the weights of a transformers model that Init converts."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from deepspeed.linear.config import LoRAConfig
from torch import nn

from .experts import STACKS
from .loading import is_target

_EVERY = "all-linear"  # PEFT's word


class Site(NamedTuple):
    """Where a plain model holds a weight."""

    module: Any
    parameter: str
    is_stack: bool = False

    @property
    def weight(self) -> Any:
        return self.module._parameters[self.parameter]

    @property
    def is_transposed(self) -> bool:
        if self.is_stack:
            return bool(getattr(self.module, "is_transposed", False))
        return not isinstance(self.module, nn.modules.Linear)

    def key(self, name: str) -> str:
        """Returns the weight's key in the plain model, given the name of its new layer."""
        return name if self.is_stack else f"{name}.weight"


def _sites(model: nn.Module, stacks: Container[object] = ()) -> Iterator[tuple[str, Site]]:
    for name, module in model.named_modules(remove_duplicate=False):
        kind = type(module)
        if ".lora_" in name:  # PEFT's own
            continue
        # Other subclasses of nn.Linear do more than a matmul.
        if kind is nn.modules.Linear or kind.__name__ in ("Conv1D", "FalconLinear"):
            yield name, Site(module, "weight")
        elif "Experts" in kind.__name__ and not isinstance(module, STACKS):
            for key, each in module.named_parameters(recurse=False):
                is_stack = (
                    len(getattr(each, "ds_shape", each.shape)) == 3 or (module, key) in stacks
                )
                if is_stack and not key.endswith("bias"):
                    yield f"{name}.{key}", Site(module, key, is_stack=True)


def _is_named(name: str, site: Site, lora: Any) -> bool:
    fused = name.replace("gate_up_proj", "gate_proj") if site.is_stack else name
    return is_target(name, lora) or is_target(fused, lora)


def _entries(lora: Any) -> list[str]:
    return [lora.target_mods] if isinstance(lora.target_mods, str) else [*lora.target_mods]


def choose(model: Any, lora: Any, stacks: Container[object] = ()) -> dict[str, Site]:
    """Returns the weights to convert, by the names that their layers will have.

    `stacks` holds the module and name of each parameter that may have lost its shape to packing.
    """
    sites = dict(_sites(model, stacks))
    if lora is None:
        # Quantizing a head that is tied to the embeddings would only add memory.
        shared = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
        return {name: site for name, site in sites.items() if site.weight not in shared}
    named = {name: site for name, site in sites.items() if _is_named(name, site, lora)}
    # The default names are Llama's, which GPT-2, T5 and BERT do not have.
    if _entries(lora) == [_EVERY] or (not named and _entries(lora) == LoRAConfig().target_mods):
        body = set(model.base_model.modules()) - {model.get_output_embeddings()}
        return {name: site for name, site in sites.items() if site.module in body}
    return named


def check(model: Any, lora: Any, chosen: dict[str, Site]) -> None:
    """Raises if no weight is chosen, and warns of each of the user's names that chose none."""
    entries = [] if lora is None else _entries(lora)
    names = ", ".join(sorted({name.rpartition(".")[2] for name, _ in _sites(model)})) or "none"
    if not chosen:
        among = f" that target_mods {lora.target_mods} names" if entries else ""
        raise ValueError(f"{type(model).__name__} has no nn.Linear{among}. It has: {names}.")
    for entry in set(entries) - {_EVERY, *LoRAConfig().target_mods}:
        alone = dataclasses.replace(lora, target_mods=[entry])
        if not any(_is_named(*each, alone) for each in chosen.items()):
            warnings.warn(f"target_mods has {entry!r}, but the layers are: {names}.", stacklevel=2)
