"""The kinds of layer that are fused, and where each keeps its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ..native.abi import Function
from ..native.attention import Heads
from ..native.decoder import Layer, Norm
from ..native.matmul import Matrix
from .classes import plain_class
from .leaves import Projection


class Unfit(Exception):
    """A part of a layer is not what its family has there."""


ACTIVATIONS = {
    **dict.fromkeys(
        ("NewGELUActivation", "FastGELUActivation", "PytorchGELUTanh", "GELUTanh"),
        Function.GELU_TANH,
    ),
    "GELUActivation": Function.GELU,
    "ReLU": Function.RELU,
    **dict.fromkeys(("SiLU", "SiLUActivation"), Function.SILU),
}


def stock_name(module: nn.Module) -> str:
    """The name of its class if that is torch's or transformers' own, and otherwise nothing."""
    kind = plain_class(module)
    return kind.__name__ if kind.__module__.startswith(("torch.nn.", "transformers.")) else ""


def _stock(module: Any, *names: str) -> Any:
    if stock_name(module) not in names:
        raise Unfit
    return module


def _matrix(module: nn.Module) -> Matrix:
    if not isinstance(module, Projection) or "weight" not in module._parameters:
        raise Unfit
    return module.matrix()


def _activation(module: nn.Module) -> Function:
    return ACTIVATIONS[stock_name(_stock(module, *ACTIVATIONS))]


def _layer_norm(module: Any) -> Norm:
    if _stock(module, "LayerNorm").weight is None:
        raise Unfit
    return Norm(Function.LAYER_NORM, module.eps, module.weight, module.bias)


def _rms_norm(module: Any) -> Norm:
    return Norm(Function.RMS_NORM, _stock(module, "LlamaRMSNorm").variance_epsilon, module.weight)


def _gpt2(block: Any) -> Layer:
    attention = _stock(block.attn, "GPT2Attention", "GPT2SdpaAttention", "GPT2FlashAttention2")
    mlp, size = _stock(block.mlp, "GPT2MLP"), attention.head_dim
    scale = size**-0.5 if attention.scale_attn_weights else 1.0
    if attention.scale_attn_by_inverse_layer_idx:
        scale /= attention.layer_idx + 1
    count = attention.num_heads
    return Layer(
        attention_norm=_layer_norm(block.ln_1),
        qkv=[_matrix(attention.c_attn)],
        heads=Heads(count, count, size, getattr(attention, "scaling", scale)),
        projection=_matrix(attention.c_proj),
        mlp_norm=_layer_norm(block.ln_2),
        activated=_matrix(mlp.c_fc),
        linear=None,
        activation=_activation(mlp.act),
        down=_matrix(mlp.c_proj),
    )


def _llama(block: Any) -> Layer:
    names = ("LlamaAttention", "LlamaSdpaAttention", "LlamaFlashAttention2")
    attention, mlp = _stock(block.self_attn, *names), _stock(block.mlp, "LlamaMLP")
    qkv = [_matrix(each) for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    size = attention.head_dim
    queries, keys = (len(each.weight) // size for each in qkv[:2])
    return Layer(
        attention_norm=_rms_norm(block.input_layernorm),
        qkv=qkv,
        heads=Heads(queries, keys, size, getattr(attention, "scaling", size**-0.5)),
        projection=_matrix(attention.o_proj),
        mlp_norm=_rms_norm(block.post_attention_layernorm),
        activated=_matrix(mlp.gate_proj),
        linear=_matrix(mlp.up_proj),
        activation=_activation(mlp.act_fn),
        down=_matrix(mlp.down_proj),
    )


class Family(NamedTuple):
    read: Callable[[Any], Layer]
    attention: str  # the attribute
    is_rotary: bool


FAMILIES = {
    "GPT2Block": Family(_gpt2, "attn", is_rotary=False),
    "LlamaDecoderLayer": Family(_llama, "self_attn", is_rotary=True),
}
