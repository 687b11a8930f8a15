"""Fixes to the LoRA layer of 0.14.2 to 0.14.4, which later releases replaced.

It calls its frozen weight `base_weight`, and shards it by columns. Its arithmetic stays as it is.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ..patching import Function, wrap
from . import notes, where_ours
from .weights import Layout, gathered, has_other_quantizer, is_packed


def _layers(model: Any) -> list[Any]:
    from deepspeed.linear.optimized_linear import LoRAOptimizedLinear

    return [each for each in model.modules() if isinstance(each, LoRAOptimizedLinear)]


def name_the_device(module: ModuleType) -> None:
    """Makes the layer's default device the accelerator's.

    0.14.2 gives torch a bare index, which means a GPU even where there is none.
    """

    @wrap(module.LoRAOptimizedLinear, "__init__")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given.get("device") is None:
            given["device"] = get_accelerator().current_device_name()
        original(**given)


def _unsigned(saved: Tensor) -> Tensor:
    """Views packed bytes as uint8. These releases' own quantizer saves them as int8."""
    return saved.view(torch.uint8) if saved.dtype == torch.int8 else saved


def _own_part(layer: Any, saved: Tensor) -> Tensor:
    """Returns what this rank's base weight takes from a saved one, in the weight's own form."""
    weight, shards = layer.base_weight, layer.zero_shards
    saved = _unsigned(saved)
    if shards > 1 and saved.dim() == 3 and len(saved) == shards:
        saved = saved[comm.get_rank()]
    elif shards > 1 and saved.shape == (layer.output_dim, layer.input_dim) and not is_packed(saved):
        saved = saved.chunk(shards, dim=1)[comm.get_rank()]
    is_float_share = saved.shape == (layer.output_dim, layer.sharded_weight_size)
    if is_packed(weight) and is_float_share and saved.is_floating_point():
        values = saved.to(weight.device).contiguous()
        saved = type(weight)(values, quantization_config=weight.quantization_config).data
    return saved


def _convert_on_loading(kind: type, name: str, convert: Callable[[Any, Tensor], Tensor]) -> None:
    @wrap(kind, "_load_from_state_dict")
    def _(original: Function, layer: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if isinstance(saved := state.get(prefix + name), Tensor):
            state = {**state, prefix + name: convert(layer, saved.detach())}
        original(layer, state, prefix, *rest)


def _note(layer: Any) -> notes.Note:
    weight, shape = layer.base_weight, (layer.output_dim, layer.sharded_weight_size)
    is_ours = is_packed(weight) and not has_other_quantizer(weight)
    config = weight.quantization_config if is_ours else None
    return notes.of_weight(weight, Layout(shape, torch.bfloat16, config))


def _record_formats(kind: type) -> None:
    @wrap(kind, "_save_to_state_dict")
    def _(original: Function, layer: Any, destination: Any, prefix: str, *rest: Any) -> None:
        original(layer, destination, prefix, *rest)
        notes.add_record(destination, f"{prefix}base_weight", _note(layer))

    @wrap(kind, "_load_from_state_dict")
    def _(original: Function, layer: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, state, (metadata, *_, errors) = f"{prefix}base_weight", dict(state), rest
        record, saved, own = state.pop(key + notes.SUFFIX, None), state.get(key), _note(layer)
        if isinstance(saved, Tensor) and is_packed(saved) and "has_zero" in own:
            try:
                notes.check_fields(notes.of_saved(saved, record, metadata, own), own)
            except ValueError as error:
                errors.append(f"Cannot load {key}. {error}")
                return
        original(layer, state, prefix, *rest)


@where_ours
def load_own_part(module: ModuleType) -> None:
    """Lets the layer load a whole float weight, or its own shard from a stack of all of them.

    Stock takes only a tensor that is already quantized and sharded.
    """
    _convert_on_loading(module.LoRAOptimizedLinear, "base_weight", _own_part)
    _record_formats(module.LoRAOptimizedLinear)
    _convert_on_loading(module.QuantizedLinear, "weight", lambda layer, saved: _unsigned(saved))


@contextmanager
def _holding(values: dict[Tensor, Tensor]) -> Iterator[None]:
    """Gives each weight other values for the duration of the block."""
    own = {weight: weight.data for weight in values}
    try:
        for weight, other in values.items():
            weight.data = other
        yield
    finally:
        for weight, data in own.items():
            weight.data = data


@where_ours
def keep_every_shard(module: ModuleType) -> None:
    """Keeps each rank's shard of a base weight through initialize(), and in checkpoints.

    Stock gives every rank the first rank's shard at both points. Our checkpoints stack the shards.
    """

    def shards_of(engine: Any) -> dict[Tensor, int]:
        layers = _layers(engine.module)
        return {each.base_weight: each.zero_shards for each in layers if each.zero_shards > 1}

    @wrap(module.DeepSpeedEngine, "_broadcast_model")
    def _(original: Function, engine: Any) -> None:
        weights = shards_of(engine)
        if weights and engine.zero_optimization_partition_weights():
            raise ValueError(
                "ZeRO-3 would mix up the ranks' shards of the base weights. It shards them by "
                "itself: set base_weight_sharding=1, or use ZeRO-2."
            )
        with _holding({each: each.data.new_zeros(1) for each in weights}):
            original(engine)

    @wrap(module.DeepSpeedEngine, "save_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(engine, *args, **kwargs).arguments
        weights = {} if given.get("exclude_frozen_parameters") else shards_of(engine)
        stacks = {}
        for weight, count in weights.items():
            stack = gathered(weight.data[None], count)
            if engine.save_non_zero_checkpoint:
                stacks[weight] = stack.cpu()
        with _holding(stacks):
            return original(engine, *args, **kwargs)

    @wrap(module.DeepSpeedEngine, "load_module_state_dict")
    def _(original: Function, engine: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        # The engine copies these in raw, which would overwrite what the layers have just loaded.
        if fragments := checkpoint.get(module.FROZEN_PARAM_FRAGMENTS):
            bases = {layer.base_weight for layer in _layers(engine.module)}
            loaded = {
                name: weight
                for weight, name in engine.param_names.items()
                if (weight in bases or is_packed(weight)) and not hasattr(weight, "ds_id")
            }
            checkpoint = {**checkpoint, module.FROZEN_PARAM_FRAGMENTS: {**fragments, **loaded}}
        return original(engine, checkpoint, *args, **kwargs)
