"""DeepSpeed's fused_lion op."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..native.abi import Rule
from ..native.optimizers.batch import Options
from .calls import update_lists


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    options = Options(lr, beta1, beta2, weight_decay=weight_decay)
    update_lists(Rule.LION, options, step, tensor_lists)
