"""Whisper's decoder, each of whose layers also attends to the encoder's output."""

from ..builder import Buffer, Builder
from ..parts import Part
from ..registry import family


@family("Whisper", "WhisperDecoder", "WhisperDecoderLayer", arguments=("encoder_hidden_states",))
def whisper(p: Builder, layer: Part, x: Buffer) -> Buffer:
    attn, cross = layer.self_attn, layer.encoder_attn
    p.require(
        attn.get("layer_idx") is not None, "this transformers keeps Whisper's cache in tuples"
    )
    qkv = p.matmul(x, attn.q_proj, attn.k_proj, attn.v_proj, norm=layer.self_attn_layer_norm)
    x = p.matmul(p.attend(qkv, attn, attn.head_dim, attn.scaling), attn.out_proj, add=x)
    asked = p.matmul(x, cross.q_proj, norm=layer.encoder_attn_layer_norm)
    heard = p.cross_attend(asked, cross, cross.head_dim, cross.scaling, cross.k_proj, cross.v_proj)
    x = p.matmul(heard, cross.out_proj, add=x)
    inner = p.matmul(x, layer.fc1, norm=layer.final_layer_norm, act=layer.activation_fn)
    return p.matmul(inner, layer.fc2, add=x)
