"""Where a layer's RoPE tables come from.

They are always the model's own, so that every kind of scaling works.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .classes import parameter_names
from .parts import Part

Arguments = dict[str, Any]  # of a layer's call, by name


@dataclass(frozen=True)
class Rope:
    """A way to get a call's cos and sin. Layers with equal ones share their tables."""

    tables: Callable[[Arguments, Any, int], tuple[Tensor, Tensor]]  # arguments, source, positions
    in_pairs: bool = False  # It turns neighbouring columns, by tables of half the width.
    source: Any = field(default=None, compare=False)
    identity: Hashable = None  # equal for sources that give the same tables


def _given(arguments: Arguments, name: str, total: int) -> Any:
    return arguments.get(name)


def given(name: str = "position_embeddings") -> Rope:
    """Returns the RoPE whose cos and sin are that argument of the layer."""
    return Rope(_given, source=name, identity=name)


def _from_module(arguments: Arguments, rotary: Any, total: int) -> Any:
    if (tables := arguments.get("position_embeddings")) is not None:
        return tables
    positions, names = arguments["position_ids"], parameter_names(type(rotary))
    options = {"position_ids": positions, "seq_len": total}
    tables = rotary(
        arguments["hidden_states"], **{key: options[key] for key in options.keys() & names}
    )
    if "position_ids" in names:
        return tables
    return [table.flatten(0, -2)[positions] for table in tables]


def rope_of(attention: Part) -> Rope:
    """Returns Llama's RoPE. Up to transformers 4.42, each attention has a module for it."""
    if (rotary := attention.leave("rotary_emb")) is None:
        return given()
    frequencies = getattr(rotary, "inv_freq", None)
    # A dynamic one remembers the longest sequence that it has seen.
    if not isinstance(frequencies, Tensor) or "Dynamic" in type(rotary).__name__:
        return Rope(_from_module, source=rotary, identity=id(rotary))
    identity: Any = type(rotary), *frequencies.tolist(), getattr(rotary, "scaling_factor", None)
    return Rope(_from_module, source=rotary, identity=identity)
