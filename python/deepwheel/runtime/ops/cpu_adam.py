"""DeepSpeed's cpu_adam op. Updates return 0, as DeepSpeed's do; failures raise."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..native.abi import BIAS_CORRECTION, DECOUPLED_DECAY, Rule
from ..native.optimizers.batch import Options
from . import zenflow_adam
from .calls import update_one

# By optimizer id. This is the only setting that an update does not pass again.
_is_adamw: dict[int, bool] = {}


def options(
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    adamw: bool,
    grad_scale: float = 1.0,
) -> Options:
    flags = (BIAS_CORRECTION if bias_correction else 0) | (DECOUPLED_DECAY if adamw else 0)
    return Options(lr, beta1, beta2, eps, weight_decay, grad_scale, flags=flags)


def _adamw(optimizer_id: int) -> bool:
    if optimizer_id not in _is_adamw:
        raise ValueError(f"optimizer_id {optimizer_id} does not exist. Call create_adam first.")
    return _is_adamw[optimizer_id]


def create_adam(
    optimizer_id: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adamw_mode: bool = True,
    should_log: bool = False,
) -> int:
    _is_adamw[optimizer_id] = bool(adamw_mode)
    return 0


def destroy_adam(optimizer_id: int) -> int:
    _is_adamw.pop(optimizer_id, None)
    return 0


def adam_update_scaled_copy(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad_scale: float = 1.0,
    copy: Tensor | None = None,
) -> int:
    """Takes one Adam step on `grad * grad_scale`. `copy` also receives the new parameter."""
    adamw = _adamw(optimizer_id)
    settings = options(lr, beta1, beta2, eps, weight_decay, bias_correction, adamw, grad_scale)
    update_one(Rule.ADAM, settings, step, (param, grad, exp_avg, exp_avg_sq), copy)
    return 0


adam_update = adam_update_scaled = adam_update_scaled_copy


def adam_update_copy(*arguments: Any) -> int:
    """Calls adam_update. The extra last argument receives a copy of the new parameter."""
    return adam_update(*arguments[:-1], copy=arguments[-1])  # type: ignore[misc]


def adam_rollback(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    """Undoes the adam_update that had these same arguments."""
    for name, tensor in (("param", param), ("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq)):
        if isinstance(tensor, Tensor) and tensor.dtype != torch.float32:
            raise TypeError(
                f"{name} is {tensor.dtype}, which has rounded away too much for a step to be "
                "undone. Keep it in float32."
            )
    settings = options(lr, beta1, beta2, eps, weight_decay, bias_correction, _adamw(optimizer_id))
    update_one(Rule.ADAM_ROLLBACK, settings, step, (param, grad, exp_avg, exp_avg_sq))
    return 0


def adam_block_numel() -> int:
    """Returns the multiple at which a tensor can be split without changing the result.

    It is 1, since our kernel gives the same result for any split.
    """
    return 1


def adam_copy_supported() -> bool:
    return True


def adam_grad_scale_supported() -> bool:
    return True


def zenflow_adam_create(optimizer_id: int, cores: Sequence[int]) -> int:
    """Returns the handle of a worker that takes this optimizer's steps on those cores."""
    _adamw(optimizer_id)
    return zenflow_adam.create(partial(adam_update, optimizer_id), cores)


zenflow_adam_register_group = zenflow_adam.register_group
zenflow_adam_run_worker = zenflow_adam.run_worker
zenflow_adam_destroy = zenflow_adam.destroy
zenflow_adam_ctrl_size = zenflow_adam.ctrl_size
zenflow_adam_ctrl_init = zenflow_adam.ctrl_init
zenflow_adam_ctrl_exit = zenflow_adam.ctrl_exit
zenflow_adam_submit = zenflow_adam.submit
zenflow_adam_wait = zenflow_adam.wait
