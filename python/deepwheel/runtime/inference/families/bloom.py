"""BLOOM, which marks positions by ALiBi: a bias on each head's scores."""

from torch import Tensor

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import family
from ..rope import Arguments


def _with_alibi(arguments: Arguments) -> Tensor:
    alibi: Tensor = arguments["alibi"].float().unflatten(0, (len(arguments["hidden_states"]), -1))
    mask = arguments.get("attention_mask")
    return alibi if mask is None else alibi + mask[..., : alibi.shape[-1]]


@family("BLOOM", "BloomModel", "BloomBlock", arguments=("alibi",))
def bloom(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, mlp = layer.self_attention, layer.mlp
    p.require(
        attn.get("layer_idx") is not None, "this transformers has BLOOM's first kind of cache"
    )
    p.require(attn.beta == 1, f"{attn.path}.beta is not 1")
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    adds_normed = layer.apply_residual_connection_post_layernorm
    qkv = p.matmul(x, attn.query_key_value, norm=first)
    size, scale = attn.head_dim, attn.inv_norm_factor
    context = p.attend(qkv, attn, size, scale, by_head=True, mask=_with_alibi)
    x = p.matmul(context, attn.dense, add=p.norm(x, first) if adds_normed else x)
    inner = p.matmul(x, mlp.dense_h_to_4h, norm=second, act=mlp.gelu_impl)
    return p.matmul(inner, mlp.dense_4h_to_h, add=p.norm(x, second) if adds_normed else x)
