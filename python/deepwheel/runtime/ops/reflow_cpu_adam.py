"""DeepSpeed's reflow_cpu_adam op. Updates return 0, as DeepSpeed's do; failures raise.

`step` alone decides the bias correction, so `skip_increment_step` has no count to hold back.
"""

from __future__ import annotations

from torch import Tensor

from ..native.abi import Rule
from ..native.optimizers import gradients
from . import team
from .cpu_adam import options
from .split_step import ReadyWork, SplitStep, gradient_factor

_created: dict[int, tuple[bool, int]] = {}  # by optimizer id: whether it is AdamW, and its threads


def _settings_of(optimizer_id: int) -> tuple[bool, int]:
    if optimizer_id not in _created:
        raise ValueError(
            f"optimizer_id {optimizer_id} does not exist. Call reflow_create_adam first."
        )
    return _created[optimizer_id]


def reflow_create_adam(
    optimizer_id: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adamw_mode: bool = True,
    should_log: bool = False,
    num_threads: int = -1,
) -> int:
    _created[optimizer_id] = bool(adamw_mode), int(num_threads)
    return 0


def reflow_destroy_adam(optimizer_id: int) -> int:
    _created.pop(optimizer_id, None)
    return 0


def reflow_adam_update_params_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    half_params: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
    maximize: bool = False,
    ready_work: ReadyWork | None = None,
    destination_offset: int = 0,
) -> int:
    """Writes the weights of a step on `grads / combined_scale` to `half_params`, and no state."""
    adamw, threads = _settings_of(optimizer_id)
    factor = gradient_factor(combined_scale, maximize)
    settings = options(lr, beta1, beta2, epsilon, weight_decay, bias_correction, adamw, factor)
    split = SplitStep(Rule.ADAM, settings, step, threads, (params_fp32, grads, exp_avg, exp_avg_sq))
    split.write_weights(half_params, ready_work, destination_offset)
    return 0


def reflow_adam_update_state_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    bias_correction: bool,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
    maximize: bool = False,
) -> int:
    """Takes a step on `grads / combined_scale`, in the master weights and the moments."""
    adamw, threads = _settings_of(optimizer_id)
    factor = gradient_factor(combined_scale, maximize)
    settings = options(lr, beta1, beta2, epsilon, weight_decay, bias_correction, adamw, factor)
    split = SplitStep(Rule.ADAM, settings, step, threads, (params_fp32, grads, exp_avg, exp_avg_sq))
    split.write_state()
    return 0


def reflow_adam_memory_fence() -> None:
    """Does nothing: every thread sees an update's stores once the update has returned."""


def reflow_bf16_accumulate(dst: Tensor, src: Tensor) -> None:
    """Adds `src` to `dst`, in any of the float types."""
    with team.fitted(-1):
        gradients.take(dst, src, adds=True)
