"""DeepSpeed's reflow_cpu_lion op. Updates return 0, as DeepSpeed's do; failures raise.

Lion's rule does not depend on the step, so `skip_increment_step` has no count to hold back.
"""

from __future__ import annotations

from torch import Tensor

from ..native.abi import Rule
from ..native.optimizers.batch import Options
from .split_step import ReadyWork, SplitStep, gradient_factor

_threads: dict[int, int] = {}  # by optimizer id


def _threads_of(optimizer_id: int) -> int:
    if optimizer_id not in _threads:
        raise ValueError(
            f"optimizer_id {optimizer_id} does not exist. Call reflow_create_lion first."
        )
    return _threads[optimizer_id]


def reflow_create_lion(
    optimizer_id: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    weight_decay: float = 0.0,
    should_log: bool = False,
    num_threads: int = -1,
) -> int:
    _threads[optimizer_id] = int(num_threads)
    return 0


def reflow_destroy_lion(optimizer_id: int) -> int:
    _threads.pop(optimizer_id, None)
    return 0


def reflow_lion_update_params_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    half_params: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
    ready_work: ReadyWork | None = None,
    destination_offset: int = 0,
) -> int:
    """Writes the weights of a step on `grads / combined_scale` to `half_params`, and no state."""
    factor, threads = gradient_factor(combined_scale), _threads_of(optimizer_id)
    options = Options(lr, beta1, beta2, weight_decay=weight_decay, grad_scale=factor)
    split = SplitStep(Rule.LION, options, step, threads, (params_fp32, grads, exp_avg))
    split.write_weights(half_params, ready_work, destination_offset)
    return 0


def reflow_lion_update_state_halfgrad(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    params_fp32: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    combined_scale: float,
    skip_increment_step: bool = False,
) -> int:
    """Takes a step on `grads / combined_scale`, in the master weights and the moment."""
    factor, threads = gradient_factor(combined_scale), _threads_of(optimizer_id)
    options = Options(lr, beta1, beta2, weight_decay=weight_decay, grad_scale=factor)
    SplitStep(Rule.LION, options, step, threads, (params_fp32, grads, exp_avg)).write_state()
    return 0


def reflow_lion_memory_fence() -> None:
    """Does nothing: every thread sees an update's stores once the update has returned."""
