"""DeepSpeed's cpu_adagrad op. It keeps no state, since each update passes every setting."""

from __future__ import annotations

from torch import Tensor

from ..native.abi import Rule
from ..native.optimizers.batch import Options
from .calls import update_one


def create_adagrad(optimizer_id: int, *settings: float) -> int:
    return 0


def destroy_adagrad(optimizer_id: int) -> int:
    return 0


def adagrad_update(
    optimizer_id: int,
    step: int,
    lr: float,
    eps: float,
    weight_decay: float,
    param: Tensor,
    grad: Tensor,
    exp_avg_sq: Tensor,
    copy: Tensor | None = None,
) -> int:
    options = Options(lr, eps=eps, weight_decay=weight_decay)
    update_one(Rule.ADAGRAD, options, step, (param, grad, exp_avg_sq), copy)
    return 0


adagrad_update_copy = adagrad_update
