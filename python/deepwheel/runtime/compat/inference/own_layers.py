"""Corrects DeepSpeed's own inference layers, for programs that build them by hand."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

from ... import ops
from ..patching import Function, wrap
from .engine import OP


def follow_the_cache(module: ModuleType) -> None:
    """Makes them continue from the caller's KV cache, and not from that of their last call."""
    compute = inspect.signature(module.DeepSpeedSelfAttention.compute_attention)
    if "layer_past" not in compute.parameters:
        raise LookupError("compute_attention has no layer_past")
    if OP not in ops.SUPPLIED:
        return

    @wrap(module.DeepSpeedTransformerInference, "forward")
    def _(original: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())):
            raise TypeError(
                "DeepSpeed's own inference layers cannot use a transformers Cache. Pass each a "
                "pair of tensors, or let init_inference() inject the model."
            )
        if kwargs.keys() & {"layer_past", "past_key_value"}:
            layer.layer_past = None  # The caller keeps the cache, so None starts a new sequence.
        return original(layer, *args, **kwargs)

    @wrap(module.DeepSpeedSelfAttention, "compute_attention")
    def _(original: Function, attention: Any, *args: Any, **kwargs: Any) -> Any:
        from ...ops.inference.context import follow

        past = compute.bind(attention, *args, **kwargs).arguments["layer_past"]
        follow(attention.config.layer_id, past)
        return original(attention, *args, **kwargs)
