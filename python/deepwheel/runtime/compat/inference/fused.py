"""Reads what save_mp_checkpoint_path wrote from DeepSpeed's own inference layers.

Their matrices are [inputs, outputs], fused, and split over the ranks that saved them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...inference.arithmetic import stock_name


class Names(NamedTuple):
    """Where a layer of transformers has each of the fused layer's weights."""

    attention: str
    qkv: str  # one name or three, with spaces between
    out: str
    norms: str
    up: str
    down: str


_QKV, _NORMS = "q_proj k_proj v_proj", "input_layernorm post_attention_layernorm"
_MEGATRON = ("query_key_value", "dense", _NORMS, "mlp.dense_h_to_4h", "mlp.dense_4h_to_h")
_LAYERS = {
    "GPT2Block": Names("attn", "c_attn", "c_proj", "ln_1 ln_2", "mlp.c_fc", "mlp.c_proj"),
    "GPTNeoBlock": Names("attn.attention", _QKV, "out_proj", "ln_1 ln_2", "mlp.c_fc", "mlp.c_proj"),
    "GPTJBlock": Names("attn", _QKV, "out_proj", "ln_1", "mlp.fc_in", "mlp.fc_out"),
    "GPTNeoXLayer": Names("attention", *_MEGATRON),
    "BloomBlock": Names("self_attention", *_MEGATRON),
    "OPTDecoderLayer": Names(
        "self_attn", _QKV, "out_proj", "self_attn_layer_norm final_layer_norm", "fc1", "fc2"
    ),
    "LlamaDecoderLayer": Names(
        "self_attn", _QKV, "o_proj", _NORMS, "mlp.up_proj mlp.gate_proj", "mlp.down_proj"
    ),
}


def _unfused(layer: nn.Module, ranks: list[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Yields a layer's weights by their plain names, from each rank's by DeepSpeed's."""
    kind, names = stock_name(layer), _LAYERS[stock_name(layer)]
    attention: Any = layer.get_submodule(names.attention)
    qkv = [f"{names.attention}.{name}" for name in names.qkv.split()]

    def by_columns(key: str, targets: list[str], parts: int) -> list[Tensor]:
        pieces = zip(*(rank[key].chunk(parts, -1) for rank in ranks))
        whole = [torch.cat(each, -1) for each in pieces]
        if kind == "GPTNeoXLayer" and parts == 3:  # It keeps them by head.
            by_head = [each.reshape(*each.shape[:-1], -1, attention.head_size) for each in whole]
            return [torch.stack(by_head, -2).flatten(-3)]
        return whole if len(targets) > 1 else [torch.cat(whole, -1)]

    for stem, targets, parts in (
        ("attention.attn_qkv", qkv, 1 if kind == "BloomBlock" else 3),
        ("attention.attn_o", [f"{names.attention}.{names.out}"], 0),
        ("mlp.inter_", names.up.split(), len(names.up.split())),
        ("mlp.output_", [names.down], 0),
        *((stem, [name], None) for stem, name in zip(("norm_", "mlp.attn_n"), names.norms.split())),
    ):
        module = layer.get_submodule(targets[0])
        for name in ("weight", "bias"):
            if (key := stem + name[0]) not in ranks[0] or getattr(module, name, None) is None:
                continue
            if parts:
                tensors = by_columns(key, targets, parts)
            elif ranks[0][key].dim() == 2:
                tensors = [torch.cat([rank[key] for rank in ranks])]
            else:
                tensors = [ranks[0][key]]
            for target, tensor in zip(targets, tensors):
                yield f"{target}.{name}", tensor.t() if isinstance(module, nn.Linear) else tensor


def unfuse(model: nn.Module, ranks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Returns the plain state dict of the model's layers."""
    if not all(isinstance(each, Tensor) for rank in ranks for each in rank.values()):
        raise ValueError(
            "checkpoint holds the int8 weights of DeepSpeed's own layers, which have lost their "
            "float values. Load the model's original weights instead."
        )
    state = dict(ranks[0])
    for path, layer in model.named_modules():
        if stock_name(layer) in _LAYERS and f"{path}.attention.attn_qkvw" in state:
            keys = [key for key in state if key.startswith(f"{path}.")]
            own = [{key[len(path) + 1 :]: rank[key] for key in keys} for rank in ranks]
            for key in keys:
                del state[key]
            state.update({f"{path}.{name}": tensor for name, tensor in _unfused(layer, own)})
    return state
