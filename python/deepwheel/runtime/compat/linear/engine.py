"""Fixes to how DeepSpeedEngine offloads, partitions and saves LoRA and quantized base weights."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.linear.optimized_linear import LoRAOptimizedLinear

from ..patching import Function, wrap
from . import notes, where_ours
from .kinds import layers_of
from .weights import Layout, is_packed


def _lora_layers(model: Any) -> list[Any]:
    found = (each for each in model.modules() if isinstance(each, LoRAOptimizedLinear))
    return [layer for layer in found if not layer.disabled]


def _refuse_bytes_on_disk(engine: Any, model: Any) -> None:
    is_on_disk = getattr(engine.zero_offload_param(), "device", None) == "nvme"
    if is_on_disk and any(Layout.of(each).config for each in layers_of(model).values()):
        raise ValueError(
            "ZeRO-3 swaps parameters to NVMe as floats, which a quantized weight is not. Set "
            'offload_param\'s device to "cpu", or leave the QuantizationConfig out.'
        )


@where_ours
def offload_any_base(module: ModuleType) -> None:
    """Offloads LoRA base weights, quantized or not, before the model moves to the GPU.

    Stock fails on an unquantized base, offloads only after that move, and lets the next move undo
    it.
    """

    @wrap(module.DeepSpeedEngine, "_optimized_linear_offload_setup")
    def _(original: Function, engine: Any) -> None:
        weights = (layer.weight for layer in _lora_layers(engine.module))
        lacking = [weight for weight in weights if not hasattr(weight, "offload")]
        for weight in lacking:
            weight.offload = lambda weight=weight: setattr(weight, "data", weight.data.cpu())
        try:
            original(engine)
        finally:
            for weight in lacking:
                vars(weight).pop("offload", None)

    @wrap(module.DeepSpeedEngine, "_configure_distributed_model")
    def _(original: Function, engine: Any, model: Any) -> None:
        _refuse_bytes_on_disk(engine, model)
        if layers := [layer for layer in _lora_layers(model) if layer._initialized]:
            is_sharded = any(layer.zero_shards > 1 for layer in layers)
            if is_sharded and engine.zero_optimization_partition_weights():
                raise ValueError(
                    "ZeRO-3 would mix up the ranks' shards of the base weights. It shards them by "
                    "itself: set base_weight_sharding=1, or use ZeRO-2."
                )
            for layer in layers:
                layer.weight.ds_optim_param = True  # A copy of a plain Parameter has lost it.
            engine._set_client_model(model)
            engine._optimized_linear_offload_setup()
        original(engine, model)
        if engine.fp16_enabled() or engine.bfloat16_enabled():  # It casts the parameters alone.
            for layer in layers_of(model).values():
                layer.dtype = torch.float16 if engine.fp16_enabled() else torch.bfloat16

    @wrap(LoRAOptimizedLinear, "_apply")
    def _(original: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(weight := layer.weight, "ds_offload", False):
            return original(layer, *args, **kwargs)
        layer._parameters["weight"] = None
        try:
            return original(layer, *args, **kwargs)
        finally:
            layer._parameters["weight"] = weight


@where_ours
def put_floats_first(module: ModuleType) -> None:
    """Makes ZeRO take the model's dtype from a floating-point parameter.

    Stock takes it from the first parameter, even if that is a quantized uint8 weight. Older
    releases also gather several parameters as the type of the first.
    """
    from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
    from deepspeed.runtime.zero.partition_parameters import Init

    @wrap(Init, "_allgather_params_coalesced")
    def _(original: Function, context: Any, params: list[Any], *args: Any, **kwargs: Any) -> None:
        for packed in (False, True):
            original(context, [p for p in params if is_packed(p) == packed], *args, **kwargs)

    @wrap(DeepSpeedZeRoOffload, "_convert_to_zero_parameters")
    def _(original: Function, offload: Any, config: Any, model: Any, *rest: Any) -> None:
        if offload.dtype == torch.uint8:
            floats = (each.dtype for each in model.parameters() if each.is_floating_point())
            offload.dtype = next(floats, torch.bfloat16)
        original(offload, config, model, *rest)

    @wrap(module.DeepSpeedEngine, "_configure_zero_optimizer")
    def _(original: Function, engine: Any, optimizer: Any) -> Any:
        for group in getattr(optimizer, "param_groups", ()):
            group["params"].sort(key=is_packed)  # The sort is stable, and ZeRO drops frozen ones.
        return original(engine, optimizer)


@contextmanager
def made_whole(model: Any, is_writer: bool) -> Iterator[None]:
    """Gathers sharded base weights for the duration of the block.

    Only the rank that writes keeps the whole weights, and in host memory.
    """
    layers = [layer for layer in _lora_layers(model) if layer.zero_shards > 1]
    shards = [layer.weight.data for layer in layers]
    device = get_accelerator().current_device_name()
    try:
        for layer, shard in zip(layers, shards):
            whole = Layout.of(layer).joined(shard.to(device))
            if is_writer:
                layer.weight.data, layer.is_gathered = whole.cpu(), True
        yield
    finally:
        for layer, shard in zip(layers, shards):
            layer.weight.data, layer.is_gathered = shard, False


@where_ours
def save_every_shard(module: ModuleType) -> None:
    """Saves whole base weights in checkpoints, and lets each layer load its own part.

    A stock checkpoint holds only the first rank's shard of each base weight.
    """

    @wrap(module.DeepSpeedEngine, "save_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(engine, *args, **kwargs).arguments
        if given.get("exclude_frozen_parameters"):
            return original(engine, *args, **kwargs)
        with made_whole(engine.module, engine.save_non_zero_checkpoint):
            return original(engine, *args, **kwargs)

    @wrap(module.DeepSpeedEngine, "_zero3_consolidated_16bit_state_dict")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(engine, *args, **kwargs)
        for name, layer in layers_of(engine.module).items():
            if (key := f"{name}.weight".lstrip(".")) in (state or ()):
                notes.add_record(state, key, notes.of_layer(layer))
        return state

    @wrap(module.DeepSpeedEngine, "load_module_state_dict")
    def _(original: Function, engine: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        # The engine copies these in raw, which would overwrite what the layers have just loaded.
        if fragments := checkpoint.get(module.FROZEN_PARAM_FRAGMENTS):
            loaded = {
                f"{name}.weight".lstrip("."): layer.weight
                for name, layer in layers_of(engine.module).items()
                if not hasattr(layer.weight, "ds_id")
            }
            checkpoint = {**checkpoint, module.FROZEN_PARAM_FRAGMENTS: {**fragments, **loaded}}
        return original(engine, checkpoint, *args, **kwargs)
