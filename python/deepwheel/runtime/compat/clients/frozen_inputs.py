"""Gives a block's adapters their gradients where everything before the block is frozen.

Reentrant checkpointing and ZeRO-3's leaf modules both wait for the gradient of the block's input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..patching import Function, wrap


def needing_a_gradient(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments, of which the first float tensor needs a gradient if none did."""
    floats = [each for each in args if isinstance(each, Tensor) and each.is_floating_point()]
    if not floats or not torch.is_grad_enabled() or any(each.requires_grad for each in floats):
        return args
    first = floats[0].detach().requires_grad_().clone()  # The block may change it in place.
    return tuple(first if each is floats[0] else each for each in args)


def _before_leaf(leaf: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return needing_a_gradient(args)


def train_first_leaf(module: Any) -> None:
    """Lets ZeRO-3 train a leaf module, such as a mixture of experts, whose input is frozen.

    Stock refuses it, or reduces its gradients before they exist.
    """

    @wrap(module.DeepSpeedZeroOptimizer_Stage3, "create_reduce_and_remove_grad_hooks")
    def _(original: Function, zero: Any) -> None:
        original(zero)
        for leaf in zero.leaf_parameters:
            zero._leaf_module_hooks.append(
                leaf.register_forward_pre_hook(_before_leaf, prepend=True)
            )
