"""The first pass: adds each gradient to its sum on the host, and notes the norm of that sum."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...native import memory
from ...native.files import locked
from ...native.optimizers import gradients


def host_zeros(count: int, dtype: torch.dtype, is_locked: bool) -> Tensor:
    return locked.zeros(count, dtype) if is_locked else memory.zeros(count, dtype)


def lend_gradient(master: Tensor, sums: Tensor) -> None:
    """Makes the sums a master's gradient. torch would insist on the master's type and size."""
    master.grad = grad = master.new_zeros(()).expand(master.shape)
    grad.data = sums


def part_of(grad: Tensor, start: int, count: int) -> Tensor:
    """Returns a run of a gradient's values. Making no view of a whole one saves microseconds."""
    return grad if count == grad.numel() else grad.reshape(-1).narrow(0, start, count)


class _Norm(float):
    """Stands in for a tensor of one value, which takes longer to make than a small norm."""

    def item(self) -> float:
        return float(self)


def add_gradient(zero: Any, key: int, total: Tensor, grad: Tensor) -> None:
    """Adds a gradient to its sum. A parameter has a sum if ZeRO's table of norms has its key."""
    norms = zero.norm_for_param_grads
    if grad.is_cpu:
        norms[key] = _Norm(gradients.take(total, grad, adds=key in norms))
        return
    # The GPU does the arithmetic, so that backward() never waits for the host.
    grad = grad.detach().reshape(-1)
    if key in norms:
        grad = total.to(grad.device, non_blocking=True).add_(grad)
    grad = grad.to(total.dtype)
    norms[key] = torch.linalg.vector_norm(grad, dtype=torch.float32)
    total.copy_(grad, non_blocking=True)


def measure(zero: Any, key: int, total: Tensor) -> None:
    """Notes the norm of a sum that the user has set."""
    zero.norm_for_param_grads[key] = _Norm(gradients.take(total, None))


def have_overflowed(zero: Any) -> bool:
    return not math.isfinite(sum(zero.norm_for_param_grads.values()))


class Sums:
    """Keeps track of the gradients that are on their way from a GPU."""

    def __init__(self) -> None:
        self._stream: Any = None
        self._in_flight: Tensor | None = None

    def add_beside(self, zero: Any, key: int, total: Tensor, grad: Tensor) -> None:
        """Adds a gradient that nothing else will write, while a GPU computes the next one."""
        if not grad.is_cuda:
            add_gradient(zero, key, total, grad)
            return
        self._stream = self._stream or torch.cuda.Stream(grad.device)  # type: ignore[no-untyped-call]
        current = torch.cuda.current_stream(grad.device)
        # With one gradient in flight, they cannot pile up on a GPU whose link is slow.
        current.wait_stream(self._stream)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            add_gradient(zero, key, total, grad)
        self._in_flight = grad

    def wait(self) -> None:
        """Waits until the sums have reached the host."""
        from deepspeed.accelerator import get_accelerator

        get_accelerator().synchronize()
        self._in_flight = None

    def complete(self, zero: Any, missing: Iterable[tuple[int, Tensor]]) -> None:
        """Gives sums of zero to the parameters that got no gradient, and waits for the rest."""
        for key, total in missing:
            total.zero_()
            zero.norm_for_param_grads[key] = _Norm(0)
        self.wait()


def sums_of(zero: Any) -> Sums:
    sums: Sums = vars(zero).get("_deepwheel_sums") or vars(zero).setdefault(
        "_deepwheel_sums", Sums()
    )
    return sums


def is_alone(zero: Any) -> bool:
    """Whether this rank has the whole gradient, so that it needs no bucket and no reduction."""
    from deepspeed import comm

    return bool(comm.get_world_size() == 1 and zero.sequence_parallel_size == 1)
