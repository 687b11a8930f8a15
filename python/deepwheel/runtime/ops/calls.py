"""Converts DeepSpeed's two calling conventions for optimizer ops into batches, and runs them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from ..native.abi import Rule
from ..native.optimizers.batch import Batch, Options
from ..native.optimizers.step import run


def update_one(
    rule: Rule,
    options: Options,
    step: int,
    tensors: Sequence[Tensor],
    copy: Tensor | None = None,
) -> list[Tensor]:
    """Steps one parameter. `tensors` is the parameter, its gradient and its moments."""
    batch = Batch(rule, cpu_only=rule is not Rule.LAMB, label=lambda row: "the update")
    batch.add(options, [[tensor] for tensor in tensors], [int(step)], [copy])
    return run(batch)


def update_lists(
    rule: Rule, options: Options, step: int, tensor_lists: Sequence[Sequence[Tensor]]
) -> None:
    """Steps many parameters. `tensor_lists` is the gradients, the parameters and each moment."""
    if len(tensor_lists) < 2:
        raise ValueError("tensor_lists must hold the gradients, the parameters and the moments")
    grads, params, *moments = tensor_lists
    batch = Batch(rule)
    batch.add(options, [params, grads, *moments], [int(step)] * len(params))
    run(batch)
