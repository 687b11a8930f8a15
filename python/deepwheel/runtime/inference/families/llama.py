"""Llama, and the families whose layers are Llama's."""

from ..arithmetic import rms_norm
from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import ROTARY_ENDS, family
from ..rope import rope_of

for name in ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"):
    rms_norm(name)
rms_norm("GemmaRMSNorm", eps="eps", gain_offset=1)


@family("Gemma", "GemmaModel", "GemmaDecoderLayer", ends=ROTARY_ENDS)
@family("Qwen3", "Qwen3Model", "Qwen3DecoderLayer", ends=ROTARY_ENDS)
@family("Qwen2", "Qwen2Model", "Qwen2DecoderLayer", ends=ROTARY_ENDS)
@family("Mistral", "MistralModel", "MistralDecoderLayer", ends=ROTARY_ENDS)
@family("Llama", "LlamaModel", "LlamaDecoderLayer", ends=ROTARY_ENDS)
def llama(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp = layer.self_attn, layer.mlp
    size, norms = attn.head_dim, (attn.get("q_norm"), attn.get("k_norm"))
    qkv = p.matmul(x, attn.q_proj, attn.k_proj, attn.v_proj, norm=layer.input_layernorm)
    scale = attn.get("scaling", size**-0.5)
    context = p.attend(qkv, attn, size, scale, rope=rope_of(attn), head_norms=norms)
    x = p.matmul(context, attn.o_proj, add=x)
    norm = layer.post_attention_layernorm
    inner = p.matmul(x, mlp.gate_proj, norm=norm, act=mlp.act_fn, times=mlp.up_proj)
    return p.matmul(inner, mlp.down_proj, add=x)
