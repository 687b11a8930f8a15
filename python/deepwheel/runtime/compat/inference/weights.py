"""Loads the option `checkpoint` into a plain model, and writes `save_mp_checkpoint_path`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...inference.caller import warn_caller
from ...inference.saving import plain_state_dict
from ..checkpoints import reading
from ..checkpoints.workspace import replacing
from . import fused
from .listing import LISTING, Files, files_of

_WEIGHTS = "weights.pt"


def _read(paths: list[Path]) -> dict[str, Any]:
    """Maps the files into memory where it can, so that only what is used is read."""
    state: dict[str, Any] = {}
    for path in paths:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load_file

            state.update(load_file(path))
            continue
        held = reading.load(path, "cpu", mmap=True)
        if not isinstance(held, dict):
            raise TypeError(f"checkpoint names {path}, which holds no state dict.")
        inner = (held[key] for key in ("module", "model") if isinstance(held.get(key), dict))
        state.update(next(inner, held))  # A training checkpoint holds more than weights.
    return state


def _matched(model: nn.Module, files: Files) -> dict[Tensor, Tensor]:
    """Returns the stored values of each of the model's tensors, or raises."""
    state = _read(files.whole)
    if files.by_rank:
        state.update(fused.unfuse(model, [*map(_read, files.by_rank)]))
    for old, new in (("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")):
        state = {key.replace(old, new): each for key, each in state.items()}  # BERT's first files
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # Files have it or not, as models do.
    found: dict[Tensor, Tensor] = {}
    unused = {key for key in state if key.endswith("weight")}
    for name, tensor in model.state_dict(keep_vars=True).items():
        keys = [key for key in (name, name.removeprefix(prefix), prefix + name) if key in state]
        if not keys:
            continue
        stored = state[keys[0]]
        unused.discard(keys[0])
        if stored.shape != tensor.shape or stored.is_floating_point() != tensor.is_floating_point():
            raise ValueError(
                f"checkpoint has {name} as {stored.dtype} of shape {tuple(stored.shape)}, but the "
                f"model has {tensor.dtype} of shape {tuple(tensor.shape)}. Make the model from the "
                "config that the checkpoint was saved with."
            )
        found.setdefault(tensor, stored)  # A tied weight is stored under any one of its names.
    if missing := [name for name, each in model.named_parameters() if each not in found]:
        raise ValueError(
            f"checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}. It has "
            f"names such as {next(iter(state), 'none')}. List every file of this model's weights."
        )
    if unused:
        warn_caller(
            f"checkpoint has {len(unused)} weights that the model lacks, such as {min(unused)}. "
            "They are left out."
        )
    return found


def _tensors(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Yields a module's own tensors, each with the dict that holds it and its name."""
    for owner in (module._parameters, module._buffers, vars(module)):
        yield from ((owner, name, each) for name, each in owner.items() if isinstance(each, Tensor))


def _weightless_twin(model: Any) -> nn.Module:
    """Makes a model of transformers again, with no memory for its weights but all its buffers."""

    def to_meta(module: nn.Module, name: str, weight: Any) -> Any:
        return None if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with (
        nn.modules.module.register_module_parameter_registration_hook(to_meta),
        torch.device("cpu"),
    ):
        twin: nn.Module = type(model)(model.config)
        return twin


def _computed(model: nn.Module, found: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Returns values for the meta tensors that no file holds, such as RoPE's frequencies."""
    values: dict[Tensor, Tensor] = {}

    def lacking(root: nn.Module) -> list[tuple[str, str, Tensor]]:
        named = (
            (path, *each[1:]) for path, part in root.named_modules() for each in _tensors(part)
        )
        return [
            each
            for each in named
            if each[2].is_meta and each[2] not in found and each[2] not in values
        ]

    for root in model.modules():
        if (
            hasattr(root, "save_pretrained")
            and hasattr(root, "config_class")
            and (empty := lacking(root))
        ):
            twins = dict(_weightless_twin(root).named_modules())
            made = ((each, getattr(twins.get(path), name, each)) for path, name, each in empty)
            values.update({each: value for each, value in made if not value.is_meta})
    for path, name, _ in lacking(model):
        raise ValueError(
            f"{path}.{name} is on the meta device, and checkpoint does not hold it. Make the model "
            "with real buffers, and call init_inference() outside any block of meta tensors."
        )
    return values


@contextmanager
def loaded(model: nn.Module, checkpoint: Any, base_dir: str) -> Iterator[None]:
    """Gives the model the checkpoint's weights, or raises and leaves it as it was.

    Within the block, a meta model's weights view the files. So a rank reads only its own part, and
    a conversion makes no second copy.
    """
    found = _matched(model, files_of(checkpoint, base_dir))
    found.update(_computed(model, found))
    filled: dict[Tensor, Tensor] = {}
    for tensor, values in found.items():
        if not tensor.is_meta:
            tensor.data.copy_(values)
        elif isinstance(tensor, nn.Parameter):
            filled[tensor] = nn.Parameter(values.contiguous(), tensor.requires_grad)
        else:
            filled[tensor] = values.clone()
    for module in model.modules():
        for owner, name, tensor in [*_tensors(module)]:
            owner[name] = filled.get(tensor, tensor)
    mapped = {each.data_ptr() for each in found.values()}
    del found, filled
    try:
        yield
    finally:
        for weight in model.parameters():
            if weight.is_cpu and weight.data_ptr() in mapped:
                weight.data = weight.data.clone()


def save(model: nn.Module, folder: str) -> None:
    """Writes the whole weights, which any number of ranks can load, and their listing."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not has_ranks or torch.distributed.get_rank() == 0:
        path = Path(folder).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        with replacing(path / _WEIGHTS) as staged:
            reading.CarefulTorch.save(plain_state_dict(model), str(staged))
        listing = {"type": "ds_model", "version": 1.0, "checkpoints": [_WEIGHTS]}
        with replacing(path / LISTING) as staged:
            staged.write_text(json.dumps(listing), encoding="utf-8")
    if has_ranks:
        torch.distributed.barrier()
