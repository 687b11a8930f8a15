"""GPT-2, which XTTS, Tortoise and IndexTTS are made of."""

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import Ends, family


def _scale_of(attn: Part, backend: str) -> float:
    if attn.get("scaling") is not None:
        return float(attn.scaling)
    scale = attn.head_dim**-0.5 if attn.get("scale_attn_weights", True) else 1.0
    if attn.get("scale_attn_by_inverse_layer_idx"):
        scale /= attn.layer_idx + 1
    # Before there was `scaling`, only eager attention heeded those two settings.
    return float(scale if backend == "eager" else attn.head_dim**-0.5)


@family("GPT-2", "GPT2Model", "GPT2Block", ends=Ends("wte", "wpe", "ln_f"))
def gpt2(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp = layer.attn, layer.mlp
    for name in ("crossattention", "ln_cross_attn"):  # A call that needs them runs plain.
        layer.leave(name)
    p.require(not attn.get("is_cross_attention"), f"{attn.path} is cross-attention")
    backend, triangle = p.backend_of(attn), attn.get("bias")
    qkv = p.matmul(x, attn.c_attn, norm=layer.ln_1)
    scale, triangle = _scale_of(attn, backend), triangle if backend == "eager" else None
    context = p.attend(qkv, attn, attn.head_dim, scale, triangle=triangle)
    x = p.matmul(context, attn.c_proj, add=x)
    inner = p.matmul(x, mlp.c_fc, norm=layer.ln_2, act=mlp.act)
    return p.matmul(inner, mlp.c_proj, add=x)
