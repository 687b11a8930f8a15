"""Turns a stack of layers into a program, or finds out why that cannot be done."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..native import executor
from ..native.attention import Heads
from ..native.matmul import FORMATS
from ..native.program import Program, Step
from ..native.tensors import DTYPE_CODES, is_plain
from .builder import Buffer, Builder, Sight
from .classes import parameter_names, plain_class
from .numbering import numbered
from .parts import Part
from .projection import Projection
from .reasons import Routine, Unfit
from .registry import Family
from .stock import code_of
from .watch import Watch


class Plan(NamedTuple):
    program: Program
    program_with_states: Program  # whose outputs are those of every layer
    unfilled: Tensor  # a NaN, which stands for any hidden state that nobody has asked for
    family: Family
    layers: tuple[nn.Module, ...]
    parameters: tuple[str, ...]  # of a layer's forward
    width: int
    dtype: torch.dtype
    weight_type: torch.dtype
    device: torch.device
    sights: list[Sight]  # each kind once
    sight_of_layer: list[int]
    cache_shapes: tuple[tuple[int, int], ...]  # each layer's key heads and their size
    cross: Heads | None
    encoders: list[nn.Module]  # that make each layer's keys and values for cross-attention


def layer_list(stack: nn.Module) -> tuple[str, nn.ModuleList]:
    """Returns the name of the stack's list of layers, and that list."""
    for name, child in stack._modules.items():
        if isinstance(child, nn.ModuleList):
            return name, child
    raise Unfit("it has no list of layers")


def describe(stack: nn.Module, family: Family, watch: Watch) -> Builder:
    """Lists the steps of every layer, and audits each. Raises Unfit with the first obstacle."""
    name, layers = layer_list(stack)
    watch.module(layers)
    builder, x = Builder(), Buffer(0, ())
    for index, layer in enumerate(layers):
        part = Part(layer, f"{name}.{index}", watch)
        if part.kind.__name__ != family.layer or part.kind is not plain_class(layers[0]):
            raise Unfit(f"{part.path} is a {part.class_name}, not a {family.layer}")
        x = family.describe(builder, part, x)
        part.audit(home=part.kind.__module__)
        builder.steps[-1] = builder.steps[-1]._replace(is_output=True)
    builder.require(builder.steps, "it has no layers")
    return builder


def _check_weights(steps: list[Step], width: int) -> Tensor:
    """Raises Unfit unless the kernels can read every weight. Returns the first norm's gain."""
    widths = [width]
    vectors: list[tuple[Tensor | None, int]] = []
    matrices = [each for step in steps for each in (*step.matrices, step.linear) if each]
    for step in steps:
        heads, inputs = step.heads, widths[step.input]
        norms = (heads.query_norm, heads.key_norm) if heads else (step.norm,)
        size = heads.size if heads else inputs
        vectors += [(each, size) for norm in norms if norm for each in (norm.gain, norm.shift)]
        outputs = sum(len(each.weight) for each in step.matrices)
        widths.append(heads.queries * heads.size if heads else outputs or inputs)
    gains = [(each, size) for each, size in vectors if each is not None]
    first = gains[0][0]
    tensors = (each for matrix in matrices for each in matrix.tensors)
    for weight in (*(each for each, _ in gains), *tensors):
        if weight is None:
            continue
        if weight.device != first.device:
            raise Unfit(f"its weights are on {first.device} and on {weight.device}")
        if not executor.is_supported(weight.device) or weight.dtype not in FORMATS:
            raise Unfit(f"it has {weight.dtype} weights on {weight.device}")
        if not is_plain(weight, "A weight of an injected layer"):
            raise Unfit(f"it has a weight that is a {type(weight).__name__}, or has no memory")
    is_dense = all(each.shape == (size,) and each.is_contiguous() for each, size in gains)
    if (
        not is_dense
        or first.dtype not in DTYPE_CODES
        or not all(each.is_packable() for each in matrices)
    ):
        raise Unfit("it has a weight of an unusual shape or layout")
    return first


def plan_for(stack: nn.Module, family: Family, watch: Watch) -> Plan:
    """Returns the stack's plan, which holds for as long as the watch sees no change."""
    watch.code(code := code_of(plain_class(stack), is_deep=False))
    if code.replaced:
        raise Unfit(f"{code.replaced} has been replaced")
    if any(isinstance(each, Projection) and each.is_shard for each in stack.modules()):
        raise Routine("ranks exchange sums within its layers, for tensor parallelism")
    builder, layers = describe(stack, family, watch), tuple(layer_list(stack)[1])
    width = builder.steps[0].matrices[0].inputs
    first = _check_weights(builder.steps, width)
    crosses = {*builder.crosses}
    builder.require(len(crosses) < 2, "its layers' cross-attentions differ")
    try:
        *others, last = builder.steps
        quiet = [*(step._replace(is_output=False) for step in others), last]
        programs = [Program(steps, width, first.device) for steps in (quiet, builder.steps)]
    except ValueError as error:  # such as a head that is too large for the kernels
        raise Unfit(str(error)) from None
    sights, sight_of_layer = numbered(builder.sights)
    return Plan(
        program=programs[0],
        program_with_states=programs[1],
        unfilled=torch.full((), torch.nan, dtype=first.dtype, device=first.device),
        family=family,
        layers=layers,
        parameters=parameter_names(plain_class(layers[0])),
        width=width,
        dtype=first.dtype,
        weight_type=builder.steps[0].matrices[0].weight.dtype,
        device=first.device,
        sights=sights,
        sight_of_layer=sight_of_layer,
        cache_shapes=tuple((each.keys, each.size) for each in builder.sights),
        cross=crosses.pop() if crosses else None,
        encoders=builder.encoders,
    )
