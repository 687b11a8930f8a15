"""GPT-J, whose attention and MLP share one norm, and whose RoPE turns neighbouring columns."""

from typing import Any

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import family
from ..rope import Arguments, Rope


def _tables(arguments: Arguments, attn: Any, total: int) -> Any:
    if attn is None:
        return arguments["position_embeddings"][::-1]  # The sines come first.
    positions = arguments["position_ids"]
    attn.embed_positions = attn.embed_positions.to(positions.device)  # as its own code does
    return attn.embed_positions[positions].chunk(2, -1)[::-1]


@family("GPT-J", "GPTJModel", "GPTJBlock")
def gptj(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp, rope = layer.attn, layer.mlp, Rope(_tables, in_pairs=True)
    if (table := attn.get("embed_positions")) is not None:
        rope = Rope(_tables, in_pairs=True, source=attn.module, identity=(*table[-1].tolist(),))
    scale = attn.get("scaling") or 1 / attn.scale_attn
    qkv = p.matmul(x, attn.q_proj, attn.k_proj, attn.v_proj, norm=layer.ln_1)
    context = p.attend(qkv, attn, attn.head_dim, scale, rope=rope, triangle=attn.get("bias"))
    middle = p.matmul(context, attn.out_proj, add=x)
    inner = p.matmul(x, mlp.fc_in, norm=layer.ln_1, act=mlp.act)
    return p.matmul(inner, mlp.fc_out, add=middle)
