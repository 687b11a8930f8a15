"""GPT-NeoX and Pythia, whose attention and MLP mostly read the same input."""

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import Ends, family
from ..rope import rope_of

_ENDS = Ends("embed_in", "rotary_emb", "final_layer_norm")


@family("GPT-NeoX", "GPTNeoXModel", "GPTNeoXLayer", ends=_ENDS)
def gpt_neox(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp = layer.attention, layer.mlp
    p.require(attn.get("scaling"), "this transformers keeps GPT-NeoX's scale in another form")
    qkv = p.matmul(x, attn.query_key_value, norm=layer.input_layernorm)
    context = p.attend(qkv, attn, attn.head_size, attn.scaling, by_head=True, rope=rope_of(attn))
    middle = p.matmul(context, attn.dense, add=x)
    source = x if layer.use_parallel_residual else middle
    inner = p.matmul(source, mlp.dense_h_to_4h, norm=layer.post_attention_layernorm, act=mlp.act)
    return p.matmul(inner, mlp.dense_4h_to_h, add=middle)
