"""DeepSpeed's cpu_lion op. It keeps no state, since each update passes every setting."""

from __future__ import annotations

from torch import Tensor

from ..native.abi import Rule
from ..native.optimizers.batch import Options
from .calls import update_one


def create_lion(optimizer_id: int, *settings: float) -> int:
    return 0


def destroy_lion(optimizer_id: int) -> int:
    return 0


def lion_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    copy: Tensor | None = None,
) -> int:
    options = Options(lr, beta1, beta2, weight_decay=weight_decay)
    update_one(Rule.LION, options, step, (param, grad, exp_avg), copy)
    return 0


lion_update_copy = lion_update
