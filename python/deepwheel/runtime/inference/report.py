"""Says what was injected into a model, and why the rest was not."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from .plan import layer_list
from .projection import Projection
from .reasons import Unfit
from .registry import family_of_stack
from .stack import Layer, Stack


@dataclass(frozen=True)
class StackReport:
    """A stack of layers, such as a LlamaModel."""

    name: str
    family: str
    layers: int
    obstacle: str | None  # why it cannot run native code as it is now
    native_calls: int
    plain_calls: dict[str, int]  # by reason

    def __str__(self) -> str:
        state = f"plain, because {self.obstacle}" if self.obstacle else "native"
        lines = [f"{self.name}: {self.layers} layers of {self.family}, {state}"]
        lines += [f"  native calls: {self.native_calls}"]
        lines += [
            f"  plain calls: {count}, because {why}" for why, count in self.plain_calls.items()
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    stacks: list[StackReport]
    linear_layers: int  # that are injected
    int8_layers: int  # among those
    int4_layers: int
    left_out: dict[str, str]  # the other lists of layers by name, each with its reason

    def __str__(self) -> str:
        lines = [*map(str, self.stacks), *(f"{name}: {why}" for name, why in self.left_out.items())]
        counts = f"{self.int8_layers} of int8"
        if self.int4_layers:
            counts += f", {self.int4_layers} of int4"
        lines += [f"Injected linear layers: {self.linear_layers} ({counts})"]
        return "\n".join(lines)


@torch.no_grad()
def _of_stack(name: str, stack: Stack) -> StackReport:
    family, record, obstacle = family_of_stack(stack), stack.record, None
    assert family
    try:
        stack.plan()
    except Unfit as reason:
        obstacle = str(reason)
    return StackReport(
        name=name or type(stack).__name__,
        family=family.name,
        layers=len(layer_list(stack)[1]),
        obstacle=obstacle,
        native_calls=record.native_calls,
        plain_calls=dict(record.plain_calls),
    )


def _why_left_out(first: nn.Module) -> str:
    name = type(first).__name__
    if isinstance(first, Layer):
        return (
            f"only its linear layers and norms are injected, since a known stack must hold {name}"
        )
    return f"not injected, because no family describes {name}"


def report_on(model: nn.Module) -> Report:
    stacks, left_out = [], {}
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, Stack):
            stacks.append(_of_stack(name, module))
        elif isinstance(module, nn.ModuleList) and len(module) and module not in covered:
            left_out[name] = _why_left_out(module[0])
        else:
            continue
        covered.update(module.modules())
    bits = [each.bits for each in model.modules() if isinstance(each, Projection)]
    return Report(
        stacks=stacks,
        linear_layers=len(bits),
        int8_layers=bits.count(8),
        int4_layers=bits.count(4),
        left_out=left_out,
    )
