"""The inference matmuls. Weights are [inputs, outputs], unless transposed or int8."""

from __future__ import annotations

import torch
from torch import Tensor

from ...native import matmul
from ...native.executor import gpu_of
from ...native.matmul import Matrix
from ...native.tensors import check_beside, check_dense
from . import pointwise, reshaping


def _quantized(weight: Tensor, scales: Tensor, groups: int) -> Matrix:
    """Returns an int8 weight as a Matrix with one scale for each row.

    Each group is a run of consecutive rows. The groups' scales are the first values of `scales`.
    """
    check_dense("weight", weight, also=torch.int8)
    check_beside("the scales", scales, weight)
    if weight.dtype != torch.int8 or weight.dim() != 2:
        raise TypeError(f"weight must be an int8 matrix, not {weight.dtype} {tuple(weight.shape)}.")
    if not 0 < groups <= scales.numel() or len(weight) % groups:
        raise ValueError(
            f"{groups} groups do not fit {len(weight)} rows of weights and {scales.numel()} scales."
        )
    of_rows = scales.flatten()[:groups].repeat_interleave(len(weight) // groups)
    return Matrix(weight.contiguous(), scales=of_rows)


def dequantize(weight: Tensor, scales: Tensor, groups: int, *, dtype: torch.dtype) -> Tensor:
    return _quantized(weight, scales, groups).dequantized(dtype)


def _matrix(weight: Tensor, scales: Tensor | None, is_int8: bool, transposed: bool) -> Matrix:
    if is_int8:
        check_dense("the scales", scales)
        assert scales is not None
        return _quantized(weight, scales, len(scales))
    check_dense("weight", weight)
    if weight.dim() != 2:
        raise ValueError(f"weight has shape {tuple(weight.shape)}, but must be a matrix.")
    return Matrix(weight if transposed else weight.t())


@torch.no_grad()
def _matmul(x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
    weight, _, scales = matrix.tensors
    check_dense("input", x)
    gpu_of(x.device, "input")
    check_beside("weight", weight, x, also=torch.int8)
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"input has shape {tuple(x.shape)}, but weight takes {weight.shape[1]} values. "
            "Check transposed_mode."
        )
    if bias is not None:
        bias = pointwise.per_column("bias", bias, x.new_empty((0, len(weight)))).tensor.contiguous()
    matrix = Matrix(weight, bias, scales)
    rows = x.shape[:-1].numel() if weight.numel() else 0
    if matmul.is_ours(rows, x.dtype, weight) and matrix.is_packable():
        return matmul.linear(x, matrix, x.dtype)
    weight = weight.to(x.dtype) if scales is None else matrix.dequantized(x.dtype)
    return torch.nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))


def vector_matmul(
    x: Tensor, weight: Tensor, async_op: bool, scales: Tensor, is_int8: bool, transposed: bool
) -> Tensor:
    return _matmul(x, _matrix(weight, scales, is_int8, transposed))


def linear_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    add_bias: bool,
    for_flash_attention: bool,
    heads: int,
    transposed: bool,
    rope_theta: float = 0.0,
) -> Tensor:
    out = _matmul(x, _matrix(weight, None, False, transposed), bias if add_bias else None)
    return reshaping.split_for_flash_attention(out, heads) if for_flash_attention else out


def qkv_gemm(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    add_bias: bool,
    is_int8: bool,
    transposed: bool,
) -> list[Tensor]:
    normed = pointwise.layer_norm(x, gamma, beta, eps)
    matrix = _matrix(weight, scales, is_int8, transposed)
    return [_matmul(normed, matrix, bias if add_bias else None), normed]


def rms_qkv_gemm(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    gamma: Tensor,
    eps: float,
    is_int8: bool,
    transposed: bool,
) -> list[Tensor]:
    normed = pointwise.rms_norm(x, gamma, eps)
    return [_matmul(normed, _matrix(weight, scales, is_int8, transposed)), normed]


def _mlp(x: Tensor, up: Matrix, bias: Tensor | None, activation: int, down: Matrix) -> Tensor:
    return _matmul(pointwise.activate(_matmul(x, up), bias, activation), down)


def mlp_gemm(
    x: Tensor,
    residual: Tensor,
    input_bias: Tensor,
    up: Tensor,
    down: Tensor,
    bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    pre_ln: bool,
    mlp_after_attn: bool,
    up_scales: Tensor,
    down_scales: Tensor,
    is_int8: bool,
    activation: int,
    transposed: bool,
) -> list[Tensor]:
    if mlp_after_attn:
        normed = pointwise.layer_norm_residual(x, input_bias, residual, gamma, beta, eps)
    else:
        normed = pointwise.layer_norm(residual, gamma, beta, eps)
    first = _matrix(up, up_scales, is_int8, transposed)
    second = _matrix(down, down_scales, is_int8, transposed)
    return [_mlp(normed, first, bias, activation, second), normed]


def rms_mlp_gemm(
    x: Tensor,
    residual: Tensor,
    up: Tensor,
    down: Tensor,
    gamma: Tensor,
    eps: float,
    up_scales: Tensor,
    down_scales: Tensor,
    is_int8: bool,
    activation: int,
    transposed: bool,
) -> list[Tensor]:
    """Applies an RMS norm and the MLP to x + residual. Returns the result, and that sum.

    It leaves `residual` unchanged, since DeepSpeed's ResidualAddOp adds `x` to it afterwards.
    """
    normed, total = pointwise.pre_rms_norm(x, residual, gamma, eps)
    first = _matrix(up, up_scales, is_int8, transposed)
    second = _matrix(down, down_scales, is_int8, transposed)
    return [_mlp(normed, first, None, activation, second), total]


def fused_gemm_gelu(
    x: Tensor,
    up: Tensor,
    up_scales: Tensor,
    bias: Tensor,
    down: Tensor,
    down_scales: Tensor,
    is_int8: bool,
    transposed: bool,
) -> Tensor:
    inner = pointwise.bias_gelu(_matmul(x, _matrix(up, up_scales, is_int8, transposed)), bias)
    return _matmul(inner, _matrix(down, down_scales, is_int8, transposed))


def einsum_sec_sm_ecm(q: Tensor, w: Tensor) -> Tensor:
    check_dense("Q", q)
    if q.dim() != 3:
        raise ValueError(f"Q has shape {tuple(q.shape)}, but must be [tokens, experts, capacity].")
    return _matmul(q.permute(1, 2, 0), _matrix(w, None, False, False))
