"""Matmul with FP6 weights, which use the FP quantizer's 6-bit format with one scale a row."""

from __future__ import annotations

import torch
from torch import Tensor

from ...native.tensors import check_beside, check_dense, check_shape, check_typed, check_writable
from ...quantized import codec
from ...quantized.matmul import PackedMatrix, matmul

# The magnitude of each code, which has three exponent bits and two of mantissa.
_MAGNITUDES = [m / 16 if e == 0 else (4 + m) * 2.0 ** (e - 5) for e in range(8) for m in range(4)]


def _packed_rows(weight: Tensor) -> Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=weight.device)
    sizes = weight.float().abs().contiguous()
    codes = torch.searchsorted(magnitudes[:-1], sizes, out_int32=True)
    if (is_other := magnitudes[codes] != sizes).any():
        raise ValueError(f"weight has {weight[is_other][0].item()}, which is no FP6 value.")
    a, b, c, d = (codes | weight.signbit().int() << 5).view(len(weight), -1, 4).unbind(-1)
    quads = a | b << 6 | c << 12 | d << 18
    return torch.stack([(quads >> bit & 255).byte() for bit in (0, 8, 16)], -1).flatten(1)


def preprocess_weight(weight: Tensor) -> list[Tensor]:
    """Packs a matrix of FP6 values into two uint8 tensors, each a set of whole rows.

    Stock's two tensors are bit planes in its kernel's order, so the layouts are not compatible.
    """
    check_dense("weight", weight)
    if weight.dim() != 2 or weight.shape[1] % 16 or not weight.numel():
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}, but must be a matrix whose width 16 divides."
        )
    rows = weight.new_empty((len(weight), weight.shape[1] * 3 // 4), dtype=torch.uint8)
    for first in range(0, len(weight), 256):
        rows[first : first + 256] = _packed_rows(weight.detach()[first : first + 256])
    return [each.clone() for each in rows.tensor_split([len(rows) // 3])]


@torch.no_grad()
def linear(
    output: Tensor,
    x: Tensor,
    first_rows: Tensor,
    other_rows: Tensor,
    scales: Tensor,
    workspace: Tensor,
    outputs: int,
    tokens: int,
    inputs: int,
    split_k: int,
) -> None:
    check_dense("hidden_states", x)
    check_shape("hidden_states", x, tokens, inputs)
    check_beside("output", output, x)
    check_shape("output", output, tokens, outputs)
    check_writable("output", output)
    check_beside("scales", scales, x)
    check_shape("scales", scales.flatten(), outputs)
    format, results = codec.format_for(6, 2, inputs, has_zero=True), []
    parts = zip((first_rows, other_rows), scales.float().flatten().tensor_split([outputs // 3]))
    for rows, its_scales in parts:
        check_typed("the weights", rows, torch.uint8)
        if rows.shape != (len(its_scales), format.code_bytes):
            raise ValueError(
                f"Packed weights of shape {tuple(rows.shape)} do not make {outputs} rows of "
                f"{inputs}. Pack them with this preprocess_weight: stock's layout is another."
            )
        matrix = PackedMatrix(codec.joined(rows, its_scales, format), len(rows), inputs)
        results.append(matmul(x, lambda matrix=matrix: matrix))  # type: ignore[misc]
    output.copy_(torch.cat(results, -1))
