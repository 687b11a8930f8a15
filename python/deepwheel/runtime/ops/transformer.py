"""DeepSpeed's transformer op. Its functions use their tensors' dtype, whatever the suffix."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..bert_layer import layer, seeds
from ..bert_layer.settings import Settings, Weights

_WEIGHTS = len(Weights._fields)
_layers: dict[int, Settings] = {}


def create_transformer_layer(
    layer_id: int,
    batch_size: int,
    hidden_size: int,
    heads: int,
    intermediate_size: int,
    attn_dropout_ratio: float,
    hidden_dropout_ratio: float,
    layer_norm_eps: float,
    seed: int,
    pre_layer_norm: bool,
    test_gemm: bool,
    attn_dropout_checkpoint: bool,
    normalize_invertible: bool,
    gelu_checkpoint: bool,
    stochastic_mode: bool,
) -> int:
    if heads < 1 or hidden_size < 1 or hidden_size % heads:
        raise ValueError(f"heads is {heads}, which must divide the hidden_size {hidden_size}.")
    _layers[layer_id] = Settings(
        *(heads, attn_dropout_ratio, hidden_dropout_ratio, layer_norm_eps, seed, pre_layer_norm),
        *(attn_dropout_checkpoint, normalize_invertible, gelu_checkpoint),
    )
    seeds.restart(seed)
    return 0


def forward(layer_id: int, x: Tensor, mask: Tensor | None, *rest: Any) -> list[Any]:
    """Runs a layer forward. Returns the output, followed by 16 results for backward.

    DeepSpeed passes those to backward() unread, so the second carries all our saved state.
    """
    if layer_id not in _layers:
        raise LookupError(f"There is no layer {layer_id}. Create it in this process first.")
    weights, is_training = Weights(*rest[:_WEIGHTS]), rest[_WEIGHTS]
    step = layer.Pass.begin(_layers[layer_id], is_training)
    output, kept = layer.forward(step, x, mask, weights, will_go_back=is_training)
    return [output, None, (step, kept), *[None] * 14]


def backward(
    layer_id: int, gradient: Tensor, output: Any, inp_norm: Any, qkv_tf: Any, *rest: Any
) -> list[Tensor]:
    step, kept = qkv_tf
    of_x, _, of_weights = layer.backward(step, gradient, kept, Weights(*rest[-_WEIGHTS:]))
    return [of_x, *of_weights]


create_transformer_layer_fp32 = create_transformer_layer_fp16 = create_transformer_layer
forward_fp32 = forward_fp16 = forward
backward_fp32 = backward_fp16 = backward
