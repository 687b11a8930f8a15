"""The tensors and hyperparameters of one optimizer step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..abi import Rule
from .moments import BLOCKS


class Options(NamedTuple):
    """The hyperparameters of one parameter group. The fields match those of dw_options."""

    lr: float
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0
    grad_scale: float = 1.0
    min_trust: float = 0.0
    max_trust: float = 0.0
    flags: int = 0
    seed: int = 0
    position: int = 0


_NUMBERS = Options._fields.index("flags")  # The fields before it come from users.


def _number(name: str, value: object) -> float:
    # Text is refused although float() reads it: YAML turns 1e-3 into text, and torch refuses it.
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    return float(value)


class Batch:
    """The inputs of an optimizer step, as parallel lists with one row for each parameter."""

    def __init__(
        self,
        rule: Rule,
        *,
        cpu_only: bool = False,
        has_blocks: bool = False,
        label: Callable[[int], str] = lambda row: f"tensor {row}",
    ) -> None:
        self.rule = rule
        self.cpu_only = cpu_only
        self.label = label  # how an error message refers to a row
        self.options: list[Options] = []
        self.state_keys = (BLOCKS,) if has_blocks else rule.moments
        self.operands: dict[str, list[Tensor]] = {
            name: [] for name in ("param", "grad", *self.state_keys)
        }
        self.steps: list[int] = []
        self.groups: list[int] = []
        self.copies: list[Tensor | None] = []

    def __len__(self) -> int:
        return len(self.operands["param"])

    def add(
        self,
        options: Options,
        operands: Sequence[Sequence[Tensor]],
        steps: Sequence[int],
        copies: Sequence[Tensor | None] | None = None,
    ) -> None:
        """Adds parameters that share one set of options.

        `operands` has a list of parameters, one of gradients, and one for each state key.
        """
        if len(operands) != len(self.operands):
            raise ValueError(
                f"got {len(operands)} lists of tensors, but need one each for "
                f"{', '.join(self.operands)}"
            )
        for (name, column), tensors in zip(self.operands.items(), operands):
            if len(tensors) != len(steps):
                raise ValueError(f"{name} lists {len(tensors)} tensors for {len(steps)} parameters")
            column.extend(tensors)
        self.steps.extend(steps)
        self.copies.extend([None] * len(steps) if copies is None else copies)
        self.groups.extend([len(self.options)] * len(steps))
        numbers = map(_number, Options._fields, options[:_NUMBERS])
        self.options.append(Options._make((*numbers, *options[_NUMBERS:])))
