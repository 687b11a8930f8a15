"""BERT as an encoder: every token sees every other, and each half of a layer ends with a norm."""

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import family


@family("BERT", "BertEncoder", "BertLayer", is_causal=False)
def bert(p: Builder, layer: Part, x: Buffer) -> Buffer:
    block, middle, last = layer.attention, layer.intermediate, layer.output
    attn, size = block.self, block.self.attention_head_size
    is_decoder = layer.get("is_decoder") or attn.get("is_decoder")
    p.require(not is_decoder and not block.get("is_cross_attention"), "it is a decoder")
    positions = attn.get("position_embedding_type", "absolute")
    p.require(positions == "absolute", f"its positions are {positions}")
    qkv = p.matmul(x, attn.query, attn.key, attn.value)
    context = p.attend(qkv, attn, size, attn.get("scaling", size**-0.5), is_causal=False)
    x = p.norm(p.matmul(context, block.output.dense, add=x), block.output.LayerNorm)
    inner = p.matmul(x, middle.dense, act=middle.intermediate_act_fn)
    return p.norm(p.matmul(inner, last.dense, add=x), last.LayerNorm)
