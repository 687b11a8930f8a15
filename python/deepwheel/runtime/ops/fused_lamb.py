"""DeepSpeed's fused_lamb op."""

from __future__ import annotations

from torch import Tensor

from ..native.abi import BIAS_CORRECTION, EPS_INSIDE_ROOT, Rule
from ..native.optimizers.batch import Options
from .calls import update_one


def options(
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    eps_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Options:
    """Converts DeepSpeed's LAMB arguments to Options.

    Gradients are divided by `grad_scale`. `eps_mode` is 0 for eps inside the square root, and 1 for
    outside.
    """
    if grad_scale == 0:
        raise ValueError("grad_scale is 0, but gradients are divided by it")
    flags = (BIAS_CORRECTION if bias_correction else 0) | (0 if eps_mode else EPS_INSIDE_ROOT)
    return Options(lr, beta1, beta2, eps, weight_decay, 1 / grad_scale, min_coeff, max_coeff, flags)


def lamb(
    param: Tensor,
    copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    eps_mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Tensor:
    """Takes one LAMB step, and returns the trust ratio. An empty `copy` is ignored."""
    settings = options(
        lr, beta1, beta2, max_coeff, min_coeff, eps, grad_scale, eps_mode, bias_correction,
        weight_decay,
    )  # fmt: skip
    wanted = None if isinstance(copy, Tensor) and copy.numel() == 0 else copy
    [trust] = update_one(Rule.LAMB, settings, step, (param, grad, exp_avg, exp_avg_sq), wanted)
    return trust
