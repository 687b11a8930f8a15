"""Layers for a mixture's experts, which transformers keeps stacked in one 3-D parameter.

A layer takes the parameter's name in its module. It multiplies for all the experts in one call, so
every rank gathers the weight once, whichever experts its tokens chose.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.linear.optimized_linear import LoRAOptimizedLinear
from torch import Tensor, nn

from ...quantized import widened
from ...quantized.matmul import matmul
from ..patching import Function, overridden, wrap
from .layers import follow_casts
from .loading import use_notes
from .weights import is_transposed, whole_weight


def _base_matmul(layer: Any, x: Tensor, counts: Sequence[int]) -> Tensor:
    device = x.device
    return matmul(x, lambda: whole_weight(layer, device), is_transposed(layer), counts)


class _Factors(nn.Module):
    """One of LoRA's two matrices for each expert."""

    def __init__(self, experts: int, inputs: int, outputs: int, bias: bool, **where: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs, **where))

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        pairs = zip(torch.split(x, [*counts]), self.weight.unbind())
        used = (pair for expert, pair in enumerate(pairs) if counts[expert] or not expert)
        return torch.cat([widened.linear(*pair) for pair in used])


class QuantizedExperts(nn.Module):
    """Quantized experts. Not an nn.Linear, or PEFT would give them all the same adapter."""

    def __init__(self, quantization_config: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.quantization_config, self.dtype = quantization_config, dtype

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        return _base_matmul(self, x, counts)


class LoRAExperts(LoRAOptimizedLinear):  # type: ignore[misc]
    """Frozen experts, each with an adapter of its own."""

    def init_lora(self) -> None:
        with overridden(self, linear_cls=functools.partial(_Factors, self.weight_shape[0])):
            super().init_lora()
        nn.init.kaiming_uniform_(self.lora_weight_1.weight.data.flatten(0, 1), a=5**0.5)

    def forward(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        correction = self.lora_weight_2(self.lora_weight_1(x, counts), counts)
        return torch.add(_base_matmul(self, x, counts), correction, alpha=self.lora_scaling_factor)


use_notes(QuantizedExperts)
follow_casts(QuantizedExperts)
STACKS = (QuantizedExperts, LoRAExperts)


@functools.cache
def _grouped_forward() -> Function:
    """Returns transformers' forward that sorts the tokens by expert, made to call our layers."""
    from transformers.integrations import moe

    signature = inspect.signature(moe._grouped_linear)

    @wrap(moe, "_grouped_linear")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not isinstance(layer := given["weight"], STACKS):
            return original(*args, **kwargs)
        ends = given["offs"].tolist()
        y = layer(given["input"], [end - start for start, end in zip([0, *ends], ends)])
        return y if given.get("bias") is None else y + given["bias"].to(y.dtype)

    return moe.grouped_mm_experts_forward  # type: ignore[no-any-return]


def _forward(owner: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _grouped_forward()(owner, *args, **kwargs)


def _load_plain_keys(owner: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, child in owner.named_children():
        if isinstance(child, STACKS) and prefix + name in state:
            state[f"{prefix}{name}.weight"] = state.pop(prefix + name)


def can_sort_tokens(owner: nn.Module) -> bool:
    """Whether the module follows transformers' common interface for experts."""
    return hasattr(owner, "_apply_gate") and hasattr(owner, "is_transposed")


def connect(owner: Any) -> None:
    """Makes a module use the stacks that have replaced its parameters, and load plain state."""
    if can_sort_tokens(owner):
        owner.forward = functools.partial(_forward, owner)
    if not any(each.hook is _load_plain_keys for each in owner._load_state_dict_pre_hooks.values()):
        owner._register_load_state_dict_pre_hook(_load_plain_keys, with_module=True)


def disconnect(owner: Any) -> None:
    if can_sort_tokens(owner):
        vars(owner).pop("forward", None)
    hooks = owner._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if each.hook is _load_plain_keys]:
        del hooks[key]
