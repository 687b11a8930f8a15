"""Rounds a matrix to int8 or int4 in groups, and turns one back into floats, with torch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..native.abi import GROUP_UNIT
from ..native.matmul import Matrix, in_whole_units

# With one scale for a row, int8 raises SmolLM2's perplexity by up to 0.5%, and this halves that.
_USUAL_GROUP = {8: 64, 4: 32}
DEFAULT_BITS = 8
_INT4_OFFSET = 8

# The codes that a group's largest weight may be scaled to. Beyond 8 it is clipped.
_TOPS = (6.5, 7.0, 7.4, 7.8, 8.2, 8.7, 9.4, 10.5, -7.0)


class Scheme(NamedTuple):
    """DeepSpeed's settings num_bits and q_groups, or else the size of a group."""

    bits: int = DEFAULT_BITS
    groups: int = 0  # the fewest in a row, if that was set
    size: int = 0

    def group_size(self, columns: int) -> int:
        if self.size:
            return self.size
        most = columns // self.groups if self.groups else _USUAL_GROUP[self.bits]
        sizes = range(max(most - most % GROUP_UNIT, GROUP_UNIT), 0, -GROUP_UNIT)
        return next((size for size in sizes if columns % size == 0), columns)


def _as_stored(scales: Tensor) -> Tensor:
    """Rounds scales to float16, but not to zero."""
    return scales.abs().clamp(min=2.0**-24).half().float().copysign(scales)


def _int8_scales(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True) / 127


def _int4_scales(groups: Tensor, importance: Tensor) -> Tensor:
    """Returns the scales with the least squared error, weighted by each column's importance.

    A scale's sign mostly puts the largest weight on the side of -8, which has one more code.
    """
    low, high = groups.aminmax(dim=-1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    units = (groups / -peaks).nan_to_num_()
    best, best_fit = torch.full_like(peaks, 1 / _INT4_OFFSET), torch.zeros_like(peaks)
    for top in _TOPS:
        codes = (units * top).round_().clamp_(-_INT4_OFFSET, _INT4_OFFSET - 1)
        weighted = importance * codes
        overlap = (weighted * units).sum(-1, keepdim=True)
        step = overlap / weighted.mul_(codes).sum(-1, keepdim=True)
        fit = overlap * step
        best, best_fit = torch.where(fit > best_fit, step, best), torch.fmax(fit, best_fit)
    return best * -peaks


@torch.inference_mode(False)
@torch.no_grad()
def quantized(
    weight: Tensor, scheme: Scheme, factors: Tensor | None = None, energies: Tensor | None = None
) -> Matrix:
    """Rounds weights of [outputs, inputs], times any factors. The scales come in float32.

    int4 favours the inputs with larger energies. It takes a few rows at a time, and so needs little
    memory besides the result.
    """
    (outputs, inputs), is_int4 = weight.shape, scheme.bits == 4
    columns = in_whole_units(inputs) if is_int4 else inputs
    size = scheme.group_size(columns)
    code_type = torch.uint8 if is_int4 else torch.int8
    codes = weight.new_empty((outputs, columns * scheme.bits // 8), dtype=code_type)
    scales = weight.new_empty((outputs, columns // size), dtype=torch.float32)
    importance = weight.new_ones(inputs, dtype=torch.float32) if energies is None else energies
    importance = nn.functional.pad(importance, (0, columns - inputs)).view(-1, size)
    importance = importance + importance.mean(1, keepdim=True) / 100  # An input may have been idle.
    step = max((1 << 18 if weight.is_cpu else 1 << 22) // columns, 1)
    for given, own_codes, own_scales in zip(
        *(torch.split(x, step) for x in (weight, codes, scales))
    ):
        rows = given.float() if factors is None else given.float() * factors
        groups = nn.functional.pad(rows, (0, columns - inputs)).reshape(len(rows), -1, size)
        found = _as_stored(_int4_scales(groups, importance) if is_int4 else _int8_scales(groups))
        own_scales.copy_(found[..., 0])
        levels = (groups / found).nan_to_num_().round_().flatten(1)
        if is_int4:
            levels = levels.add_(_INT4_OFFSET).clamp_(0, 15)
            own_codes.copy_(levels[:, ::2].add(levels[:, 1::2], alpha=16))
        else:
            own_codes.copy_(levels.clamp_(-127, 127))
    return Matrix(codes, scales=scales.squeeze(1), int4_inputs=inputs if is_int4 else 0)


def as_floats(matrix: Matrix) -> Tensor:
    """Returns quantized weights in the type of their scales, on any device and under any tracer."""
    codes, _, scales, int4_inputs = matrix
    assert scales is not None
    if int4_inputs:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1).to(torch.int8) - _INT4_OFFSET
    scales = scales.reshape(len(codes), -1, 1)
    return (codes.reshape(*scales.shape[:2], -1) * scales).flatten(1)[:, : matrix.inputs]
