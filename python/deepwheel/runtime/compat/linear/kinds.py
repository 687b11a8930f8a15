"""Finds the layers of deepspeed.linear in a model."""

from __future__ import annotations

from typing import Any

from deepspeed.linear.optimized_linear import LoRAOptimizedLinear
from deepspeed.linear.quantization import QuantizedLinear

from .experts import QuantizedExperts

ADAPTERS = ("lora_weight_1.weight", "lora_weight_2.weight")  # LoRA's A and B, in a layer
_KINDS = (LoRAOptimizedLinear, QuantizedLinear, QuantizedExperts)


def layers_of(model: Any) -> dict[str, Any]:
    """Returns a model's LoRA and quantized layers, under each of their names."""
    named = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in named if isinstance(each, _KINDS)}


def has_adapter(layer: Any) -> bool:
    return isinstance(layer, LoRAOptimizedLinear) and layer._initialized


def adapters_of(layer: Any) -> list[Any]:
    """Returns LoRA's A and B, or nothing if the layer has no adapter."""
    return [layer.lora_weight_1.weight, layer.lora_weight_2.weight] if has_adapter(layer) else []


def trained_besides_adapters(model: Any) -> list[str]:
    """Returns the names of the other parameters that are trained, such as a new head's."""
    named = model.named_parameters()
    return [name for name, each in named if each.requires_grad and not name.endswith(ADAPTERS)]


def unwrapped(model: Any) -> Any:
    """Returns the model of an engine, or else the model itself."""
    from deepspeed import DeepSpeedEngine

    return model.module if isinstance(model, DeepSpeedEngine) else model
