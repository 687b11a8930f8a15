"""Phi-3, which has one matrix for queries, keys and values, and one for gate and up."""

from ..arithmetic import rms_norm
from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import ROTARY_ENDS, family
from ..rope import rope_of

rms_norm("Phi3RMSNorm")


@family("Phi-3", "Phi3Model", "Phi3DecoderLayer", ends=ROTARY_ENDS)
def phi3(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp = layer.self_attn, layer.mlp
    size, keys = attn.head_dim, attn.num_key_value_heads
    qkv = p.matmul(x, attn.qkv_proj, norm=layer.input_layernorm)
    scale = attn.get("scaling", size**-0.5)
    context = p.attend(qkv, attn, size, scale, key_heads=keys, rope=rope_of(attn))
    x = p.matmul(context, attn.o_proj, add=x)
    gate, up = p.halves(mlp.gate_up_proj)
    inner = p.matmul(x, gate, norm=layer.post_attention_layernorm, act=mlp.activation_fn, times=up)
    return p.matmul(inner, mlp.down_proj, add=x)
