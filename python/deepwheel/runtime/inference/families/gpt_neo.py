"""GPT-Neo. Its scores are not scaled, and a local layer's window is in a mask of its own."""

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import family


@family("GPT-Neo", "GPTNeoModel", "GPTNeoBlock")
def gpt_neo(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp = layer.attn.attention, layer.mlp
    p.require(p.backend_of(attn) == "eager", "its attention is not eager")
    qkv = p.matmul(x, attn.q_proj, attn.k_proj, attn.v_proj, norm=layer.ln_1)
    context = p.attend(qkv, attn, attn.head_dim, 1.0, triangle=attn.bias)
    x = p.matmul(context, attn.out_proj, add=x)
    inner = p.matmul(x, mlp.c_fc, norm=layer.ln_2, act=mlp.act)
    return p.matmul(inner, mlp.c_proj, add=x)
