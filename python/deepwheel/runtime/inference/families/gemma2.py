"""Gemma 2 and Gemma 3, which have a norm after each half of a layer as well as before it."""

from ..arithmetic import rms_norm
from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import ROTARY_ENDS, family
from ..rope import given

rms_norm("Gemma2RMSNorm", eps="eps", gain_offset=1)
rms_norm("Gemma3RMSNorm", eps="eps", gain_offset=1)
_LOCAL, _GLOBAL = "position_embeddings_local", "position_embeddings_global"  # in transformers 4


@family("Gemma 3", "Gemma3TextModel", "Gemma3DecoderLayer", arguments=(_LOCAL, _GLOBAL))
@family("Gemma 2", "Gemma2Model", "Gemma2DecoderLayer", ends=ROTARY_ENDS)
def gemma2(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp, rope = layer.self_attn, layer.mlp, given()
    if layer.takes(_LOCAL):
        rope = given(_LOCAL if attn.is_sliding else _GLOBAL)
    norms, cap = (attn.get("q_norm"), attn.get("k_norm")), attn.get("attn_logit_softcapping")
    qkv = p.matmul(x, attn.q_proj, attn.k_proj, attn.v_proj, norm=layer.input_layernorm)
    size, scale = attn.head_dim, attn.scaling
    context = p.attend(qkv, attn, size, scale, rope=rope, head_norms=norms, soft_cap=cap)
    x = p.norm(p.matmul(context, attn.o_proj), layer.post_attention_layernorm, add=x)
    norm = layer.pre_feedforward_layernorm
    inner = p.matmul(x, mlp.gate_proj, norm=norm, act=mlp.act_fn, times=mlp.up_proj)
    return p.norm(p.matmul(inner, mlp.down_proj), layer.post_feedforward_layernorm, add=x)
