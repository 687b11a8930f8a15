"""The fix that runs DeepSpeedTransformerLayer on our BERT layer."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

from .. import ops
from .patching import Function, wrap


def take_any_length(module: ModuleType) -> None:
    """Makes DeepSpeedTransformerLayer take any sequence length, and work fully with autograd.

    Stock pads to a multiple of 16 tokens with random values, which works for only one mask shape.
    It also hides its activations from autograd, so they serve one backward pass and cannot be
    checkpointed.
    """
    signature = inspect.signature(module.DeepSpeedTransformerLayer.forward)

    @wrap(module.DeepSpeedTransformerLayer, "forward")
    def _(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        from ..bert_layer import layer
        from ..bert_layer.settings import Settings, Weights

        given, config = signature.bind(self, *args, **kwargs).arguments, self.config
        op = "stochastic_transformer" if config.stochastic_mode else "transformer"
        # `grads` collects gradients for DeepSpeed's tests. Only its own function fills it.
        if given.get("grads") is not None or op not in ops.SUPPLIED:
            return original(self, *args, **kwargs)
        settings = Settings(
            *(config.heads, config.attn_dropout_ratio, config.hidden_dropout_ratio),
            *(config.layer_norm_eps, config.seed, config.pre_layer_norm),
            *(config.attn_dropout_checkpoint, config.normalize_invertible, config.gelu_checkpoint),
        )
        weights = Weights(*(getattr(self, name) for name in Weights._fields))
        step = layer.Pass.begin(settings, self.training)
        output = layer.run(step, given["hidden_states"], given.get("attention_mask"), weights)
        return (output,) if config.return_tuple else output
