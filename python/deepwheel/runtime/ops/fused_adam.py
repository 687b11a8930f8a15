"""DeepSpeed's fused_adam op."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..native.abi import Rule
from .calls import update_lists
from .cpu_adam import options


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Takes one Adam step on lists of tensors. `mode` is 0 for an L2 penalty and 1 for AdamW.

    `noop_flag` is ignored, as it is by DeepSpeed's kernel.
    """
    if mode not in (0, 1):
        raise ValueError(f"mode is {mode!r}, but must be 0 (L2 penalty) or 1 (AdamW)")
    settings = options(lr, beta1, beta2, eps, weight_decay, bool(bias_correction), mode == 1)
    update_lists(Rule.ADAM, settings, step, tensor_lists)
