"""OPT. Its 350M model has the norms after each half of a layer, and the others before."""

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import family


@family("OPT", "OPTDecoder", "OPTDecoderLayer")
def opt(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, is_before = layer.self_attn, layer.do_layer_norm_before
    p.require(attn.get("is_decoder", True), f"{attn.path} returns no cache")
    p.require(attn.code.count_reads("scaling") < 2, "this transformers scales OPT's scores twice")
    first, second = layer.self_attn_layer_norm, layer.final_layer_norm
    qkv = p.matmul(x, attn.q_proj, attn.k_proj, attn.v_proj, norm=first if is_before else None)
    context = p.attend(qkv, attn, attn.head_dim, attn.get("scaling", attn.head_dim**-0.5))
    x = p.matmul(context, attn.out_proj, add=x)
    x = x if is_before else p.norm(x, first)
    inner = p.matmul(x, layer.fc1, norm=second if is_before else None, act=layer.activation_fn)
    x = p.matmul(inner, layer.fc2, add=x)
    return x if is_before else p.norm(x, second)
