"""Fixes to the constructors and forward passes of QuantizedLinear and LoRAOptimizedLinear."""

from __future__ import annotations

import inspect
import math
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from ...quantized import widened
from ...quantized.matmul import floats_of, matmul
from ..patching import Function, replace, wrap
from . import where_ours
from .weights import Layout, is_packed, is_transposed, stored, whole_weight


def _base_matmul(layer: Any, x: Tensor) -> Tensor:
    weight, bias, transposed = stored(layer), layer.bias, is_transposed(layer)
    bias = None if bias is False else bias
    if not is_packed(weight) and weight.dim() == 2 and not getattr(weight, "ds_offload", False):
        return widened.linear(x, weight.t() if transposed else weight, bias)
    device = x.device  # The closure must not keep x alive until backward.
    y = matmul(x, lambda: whole_weight(layer, device), transposed)
    return y if bias is None else y + bias.to(y.dtype)


def follow_casts(kind: type) -> None:
    """Keeps a layer's `dtype` in step with its model's. A cast passes a packed weight by."""

    @wrap(kind, "_apply")
    def _(original: Function, layer: Any, change: Function, *args: Any, **kwargs: Any) -> Any:
        layer.dtype = change(torch.empty(0, dtype=layer.dtype, device="cpu")).dtype
        return original(layer, change, *args, **kwargs)


@where_ours
def multiply_packed(module: ModuleType) -> None:
    """Makes QuantizedLinear use our quantized matmul, in float32, float16 or bfloat16.

    Stock takes only bfloat16, dequantizes the whole weight, and keeps that copy.
    """
    kind = module.QuantizedLinear

    def initialize(
        layer: Any,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        quantization_config: Any = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super(kind, layer).__init__(input_dim, output_dim, bias=bias, dtype=dtype)
        layer.weight = module.QuantizedParameter(layer.weight.data, False, quantization_config)
        layer.quantization_config, layer.dtype = layer.weight.quantization_config, dtype

    def forward(layer: Any, input: Tensor) -> Tensor:
        return _base_matmul(layer, input)

    replace(kind, __init__=initialize, forward=forward)
    kind.quantization_config, kind.dtype = None, torch.bfloat16  # for layers that stock pickled
    follow_casts(kind)


@where_ours
def accept_any_layer(module: ModuleType) -> None:
    """Lets a LoRA layer have a bias, any size, and a float32, float16 or bfloat16 base.

    Stock refuses a bias, quantizes only bfloat16, and truncates sizes that shard unevenly.
    """
    kind = module.LoRAOptimizedLinear

    def initialize(
        layer: Any,
        input_dim: int,
        output_dim: int,
        bias: bool = False,
        lora_config: Any = None,
        quantization_config: Any = None,
        device: Any = None,
        dtype: torch.dtype = torch.bfloat16,
        linear_cls: type = module.nn.Linear,
    ) -> None:
        if lora_config is None:
            raise ValueError("LoRAOptimizedLinear needs a lora_config.")
        shards = lora_config.base_weight_sharding
        if shards != 1 and not (comm.is_initialized() and shards == comm.get_world_size()):
            raise ValueError(
                f"base_weight_sharding is {shards}, but must be 1 or the number of ranks. To "
                "shard, call deepspeed.init_distributed() first."
            )
        super(kind, layer).__init__()
        vars(layer).update(
            input_dim=input_dim,
            output_dim=output_dim,
            lora_config=lora_config,
            quantization_config=quantization_config,
            device=get_accelerator().current_device_name() if device is None else device,
            dtype=dtype,
            linear_cls=linear_cls,
            zero_shards=shards,
            sharded_weight_size=input_dim // shards,
            disabled=False,
            _initialized=False,
        )

        def drawn(shape: tuple[int, ...], bound: float) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).uniform_(-bound, bound)

        layout = Layout((output_dim, input_dim), dtype, quantization_config, shards)
        xavier = math.sqrt(6 / (output_dim + input_dim // shards))
        layer.weight = layout.parameter(drawn(layout.local_shape, xavier))
        layer.bias = bool(bias) and nn.Parameter(drawn((output_dim,), input_dim**-0.5), False)
        if not lora_config.delay_lora_init:
            layer.init_lora()

    replace(kind, __init__=initialize)
    follow_casts(kind)

    @wrap(kind, "init_lora")
    def _(original: Function, layer: Any) -> None:
        if "bias" in vars(layer):
            return original(layer)  # type: ignore[no-any-return]
        vars(layer)["bias"] = False  # init_lora passes this to the adapters as their bias flag.
        try:
            original(layer)
        finally:
            del vars(layer)["bias"]

    @wrap(module.OptimizedLinear, "__new__")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        # Stock does not pass the device on to a QuantizedLinear.
        device = inspect.signature(original).bind(*args, **kwargs).arguments.get("device")
        with nullcontext() if device is None else torch.device(device):
            return original(*args, **kwargs)


@where_ours
def gather_packed(module: ModuleType) -> None:
    """Makes LoRA layers gather their base weight still quantized, and offload it sharded or not.

    Stock gathers and keeps it dequantized, and offloads it only if it is sharded.
    """

    def forward(layer: Any, input_tensor: Tensor) -> Tensor:
        if layer.disabled:
            return _base_matmul(layer, input_tensor)
        if not layer._initialized:
            raise AssertionError("Call deepspeed.linear.init_lora(model) before running the model.")
        correction = layer.lora_weight_2(layer.lora_weight_1(input_tensor))
        base = _base_matmul(layer, input_tensor)
        return torch.add(base, correction, alpha=layer.lora_scaling_factor)

    def full_weight(layer: Any) -> Tensor:
        whole = whole_weight(layer, torch.device(get_accelerator().current_device_name()))
        return floats_of(whole, layer.dtype).view(Layout.of(layer).shape)

    replace(module.LoRAOptimizedLinear, forward=forward, full_weight=full_weight)
