"""Runs deepspeed.ops.sparse_attention on our op, with no triton."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ... import ops
from ...tiled.layouts import Layout
from ..patching import replace

_OP = "sparse_attn"


def _op() -> Any:
    from deepspeed.ops.op_builder import SparseAttnBuilder

    return ops.load(_OP) if _OP in ops.SUPPLIED else SparseAttnBuilder().load()


def supply_classes(module: Any) -> None:
    """Takes the place of the modules of MatMul and Softmax, which need triton 1.0."""
    name = "MatMul" if module.__name__.endswith("matmul") else "Softmax"
    setattr(module, name, getattr(_op(), name))


def _layout_for(layer: Any, heads: int, length: int) -> Layout:
    """Returns the layer's layout. It is made again if master_layout changes, as in a load."""
    master, block = layer.master_layout, layer.sparsity_config.block
    if length > master.shape[-1] * block:
        most = master.shape[-1] * block
        raise ValueError(f"The sequence has {length} tokens. Raise max_seq_length from {most}.")
    if len(master) not in (1, heads):
        raise ValueError(f"The query has {heads} heads, but num_heads is {len(master)}.")
    if layer._need_layout_synchronization:
        layer.get_layout(length)
    version = 0 if master.is_inference() else master._version
    source, seen, layouts = vars(layer).get("_layouts", (None, 0, {}))
    if source is not master or seen != version:
        vars(layer)["_layouts"] = master, version, (layouts := {})
    if (heads, length) not in layouts:
        layouts[heads, length] = Layout(layer.get_layout(length).expand(heads, -1, -1), block)
    return layouts[heads, length]  # type: ignore[no-any-return]


def attend_by_tiles(module: Any) -> None:
    """Gives each SparseSelfAttention its own layout, and lets it take any float type.

    Stock's layers all share the layout of the first that saw each sequence length.
    """

    def get_ops(layer: Any, H: int, L: int) -> tuple[Any, Any, Any]:
        op, sizes = _op(), (_layout_for(layer, H, L).is_set, layer.sparsity_config.block)
        return op.MatMul(*sizes, "sdd", trans_b=True), op.MatMul(*sizes, "dsd"), op.Softmax(*sizes)

    def forward(
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        _, heads, length, _ = query.shape
        op, layout = _op(), _layout_for(layer, heads, length)
        masks = key_padding_mask, attn_mask, layer.key_padding_mask_mode, layer.attn_mask_mode
        biases = op.biases_of(layout, query, rpe, *masks)
        key = layer.transpose_key_for_scores(key, length)
        return op.attention(layout, query, key, value, biases)  # type: ignore[no-any-return]

    replace(module.SparseSelfAttention, get_ops=get_ops, forward=forward)
