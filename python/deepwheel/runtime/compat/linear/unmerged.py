"""The file beside a saved model's merged weights that keeps their bases and adapters apart.

Quantizing a merged weight would round most of the training away, so Init takes the parts from here.
"""

from __future__ import annotations

import inspect
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...quantized import codec
from ...quantized.matmul import Matrix, PackedMatrix, floats_of
from . import notes
from .kinds import ADAPTERS, adapters_of, has_adapter, trained_besides_adapters
from .merging import factors_of, merged
from .targets import choose
from .weights import Layout, is_packed, is_transposed

_VERSION, _METADATA = 1, "deepwheel"


def file_name(variant: str | None = None) -> str:
    """Returns its name. Some servers would load any file that ends in .safetensors."""
    return f"deepwheel_unmerged{f'.{variant}' if variant else ''}.tensors"


def reads_without_mapping() -> bool:
    from safetensors import safe_open

    return "backend" in inspect.signature(safe_open).parameters  # from 0.8


def open_tensors(path: Any, **options: Any) -> Any:
    """Opens a safetensors file. If the library can, it reads each tensor instead of mapping all."""
    from safetensors import safe_open

    options = {"framework": "pt", **options}
    if reads_without_mapping():
        options["backend"] = "pread"
    return safe_open(path, **options)


def _exceptions(model: Any, layers: dict[str, Any]) -> dict[str, list[str]]:
    """Names what Init would convert or freeze, but should not.

    `new` is trained whole, as a new head is. `plain` is not quantized, as where PEFT has merged.
    """
    trained = trained_besides_adapters(model)
    if any(map(has_adapter, layers.values())):
        return {"new": trained, "plain": trained}
    head = model.get_output_embeddings()
    plain = [
        site.key(name) for name, site in choose(model, None).items() if site.module is not head
    ]
    return {"new": [key for key in plain if key in trained], "plain": plain}


def write(path: Path, model: Any, layers: dict[str, Any], state: dict[str, Tensor]) -> None:
    """Writes the layers' tensors, which `state` holds whole."""
    from safetensors.torch import save_file

    tensors, described, seen = {}, {}, set()
    for name, layer in layers.items():
        weight, note = state[f"{name}.weight"].detach(), notes.of_layer(layer)
        if is_packed(weight) and "has_zero" not in note:  # An application's quantizer made it.
            continue
        note.pop("shard", None)
        tensors[f"{name}.weight"] = weight.clone() if layer in seen else weight.contiguous()
        seen.add(layer)
        for key in ADAPTERS if has_adapter(layer) else ():
            tensors[f"{name}.{key}"] = state[f"{name}.{key}"].detach().clone()
        described[name] = {
            **note,
            "is_transposed": is_transposed(layer),
            "dtype": str(layer.dtype).removeprefix("torch."),
            "scale": layer.lora_scaling_factor if has_adapter(layer) else None,
        }
    contents = {"version": _VERSION, "layers": described, **_exceptions(model, layers)}
    save_file(tensors, path, {"format": "pt", _METADATA: json.dumps(contents)})


class Parts(NamedTuple):
    """One layer's saved base and adapter."""

    name: str
    note: notes.Note
    weight: Tensor
    adapters: list[Tensor]

    def _matrix(self) -> Matrix:
        if not is_packed(self.weight):
            return self.weight.flatten(0, -2)
        size, width = torch.Size(self.note["shape"]).numel(), self.note["shape"][-1]
        packed = codec.as_packed(self.name, self.weight, notes.format_of(self.note), size)
        return PackedMatrix(packed, size // width, width)

    def add_up_to(self, weight: Tensor) -> bool:
        """Whether merging them gives this weight, but for rounding."""
        if [*weight.shape] != self.note["shape"]:
            return False
        factors = factors_of(self.adapters, self.note["scale"], self.note["is_transposed"])
        own = merged(self._matrix(), factors, weight.shape, weight.dtype).to(weight.device)
        dtypes = weight.dtype, getattr(torch, self.note["dtype"])
        step = 2 * max(torch.finfo(each).eps for each in dtypes)
        floor = 1e-7 + 1e-5 * own.max().nan_to_num().abs().item()
        pairs = zip(own.flatten().split(1 << 20), weight.flatten().split(1 << 20))  # type: ignore[no-untyped-call]
        return all(torch.allclose(a, b, step, floor, equal_nan=True) for a, b in pairs)

    def base_for(self, layout: Layout) -> Tensor:
        """Returns the base as it was packed if the layout has that format, and else as floats."""
        if is_packed(self.weight) and layout.config:
            saved = notes.format_of(self.note)
            if layout.format()._replace(has_zero=saved.has_zero) == saved:
                return self.weight
        return floats_of(self._matrix(), layout.dtype).view(layout.shape)

    @property
    def rank(self) -> int | None:
        return self.adapters[0].shape[-2] if self.adapters else None

    @torch.no_grad()
    def load_adapter(self, layer: Any) -> None:
        if self.adapters:
            down, up = adapters_of(layer)
            down.copy_(self.adapters[0])
            up.copy_(self.adapters[1].float() * (self.note["scale"] / layer.lora_scaling_factor))


class Reader:
    """Reads such a file, a layer at a time."""

    def __init__(self, path: str | Path) -> None:
        from safetensors import SafetensorError

        self.path = path
        try:
            self._file = open_tensors(path)
            contents = json.loads((self._file.metadata() or {})[_METADATA])
        except (SafetensorError, KeyError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged: {error}. Copy it again. Without it, the merged weights still "
                "load outside deepspeed.linear.Init."
            ) from error
        if contents["version"] > _VERSION:
            raise ValueError(f"{path} is from a later deepwheel. Upgrade, and load it again.")
        self._layers: dict[str, notes.Note] = contents["layers"]
        self._new: list[str] = contents["new"]
        self._plain: list[str] = contents["plain"]

    def close(self) -> None:
        self._file.__exit__(None, None, None)

    @staticmethod
    def _spellings(name: str, model: Any) -> tuple[str, ...]:
        """Returns a name with and without the prefix that a model with a head gives it."""
        prefix = f"{model.base_model_prefix}."
        return name, prefix + name, name.removeprefix(prefix)

    def exceptions(self, model: Any, has_lora: bool) -> set[str]:
        """Returns the names of the parameters that stay plain, and with LoRA trainable."""
        names = self._new if has_lora else self._plain
        return {each for name in names for each in self._spellings(name, model)}

    def parts(self, name: str, model: Any) -> Parts | None:
        for own in filter(self._layers.__contains__, self._spellings(name, model)):
            note = self._layers[own]
            keys = ("weight", *(() if note["scale"] is None else ADAPTERS))
            weight, *adapters = (self._file.get_tensor(f"{own}.{key}") for key in keys)
            return Parts(own, note, weight, adapters)
        return None

    def parts_of(self, weight: Tensor, name: str, model: Any) -> Parts | None:
        """Returns a layer's parts, unless something else has since been saved as its weight."""
        if (parts := self.parts(name, model)) and not parts.add_up_to(weight):
            warnings.warn(
                f"{self.path} does not match the weights beside it, which are loaded instead.",
                stacklevel=1,
            )
            return None
        return parts
