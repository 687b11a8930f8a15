"""DeepSpeed's inference_core_ops op, for inference v2. Its kernels write into given tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from ..native.abi import Function
from ..native.matmul import by_torch
from ..native.rowwise import Term, map_rows
from ..native.tensors import check_beside, check_dense, check_shape, check_writable
from .inference import fp6
from .inference.pointwise import alike, norm, per_column, required

# The keys are inference v2's ActivationType values.
_PLAIN = {0: Function.GELU_TANH, 1: Function.RELU, 2: Function.SILU, 6: Function.IDENTITY}
_GATES = {3: Function.GELU_TANH, 4: Function.RELU, 5: Function.SILU}

cuda_wf6af16_linear = fp6.linear
preprocess_weight = fp6.preprocess_weight


def _function(choices: dict[int, Function], activation: int) -> Function:
    if activation not in choices:
        raise ValueError(f"The activation is {activation!r}, but must be one of {list(choices)}.")
    return choices[activation]


def _with_bias(x: Tensor, bias: Tensor | None) -> list[Term]:
    check_dense("input", x)
    return [Term("input", x), *([] if bias is None else [per_column("bias", bias, x)])]


def bias_activation(x: Tensor, bias: Tensor | None, activation: int) -> None:
    map_rows(_with_bias(x, bias), _function(_PLAIN, activation), out=x)


def gated_activation(output: Tensor, x: Tensor, bias: Tensor | None, activation: int) -> None:
    """Applies a gated activation to interleaved input: each gate is followed by its value."""
    terms, function = _with_bias(x, bias), _function(_GATES, activation)
    if x.dim() == 0 or x.shape[-1] % 2:
        raise ValueError(f"A gated activation needs an even width, but has {tuple(x.shape)}.")
    gates, values = ([Term(n, each[..., i::2]) for n, each, _ in terms] for i in (0, 1))
    map_rows(gates, function, gain=values, out=alike("output", output, gates[0].tensor).tensor)


def _normalize(
    output: Tensor, terms: list[Term], gamma: Tensor, beta: Tensor | None, eps: float
) -> None:
    norm(terms, gamma, beta, eps, out=alike("output", output, terms[0].tensor).tensor)


def layer_norm(output: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> None:
    _normalize(output, [Term("input", x)], gamma, required(beta), eps)


def rms_norm(output: Tensor, x: Tensor, gamma: Tensor, eps: float) -> None:
    _normalize(output, [Term("input", x)], gamma, None, eps)


def post_layer_norm(
    output: Tensor, x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, eps: float
) -> None:
    _normalize(
        output, [Term("input", x), alike("residual", residual, x)], gamma, required(beta), eps
    )


def _pre_norm(
    total: Tensor,
    output: Tensor,
    x: Tensor,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
) -> None:
    terms = [Term("input", x), alike("residual", residual, x)]
    alike("the residual's output", total, x)
    check_writable("the residual's output", total)
    alike("output", output, x)
    # The engine updates its residual in place. Any other overlap goes through a copy.
    others = [each for each in (x, residual, gamma, output, beta) if each is not None]
    is_direct = total.is_contiguous() and all(
        each.untyped_storage().data_ptr() != total.untyped_storage().data_ptr()
        or (each is not output and each.is_set_to(total))
        for each in others
    )
    written = total if is_direct else total.new_empty(total.shape)
    norm(terms, gamma, beta, eps, written, output)
    if not is_direct:
        total.detach().copy_(written)


def pre_layer_norm(
    total: Tensor,
    output: Tensor,
    x: Tensor,
    residual: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
) -> None:
    _pre_norm(total, output, x, residual, gamma, required(beta), eps)


def rms_pre_norm(
    output: Tensor, total: Tensor, x: Tensor, residual: Tensor, gamma: Tensor, eps: float
) -> None:
    _pre_norm(total, output, x, residual, gamma, None, eps)


def create_handle() -> None:
    """Does nothing, since torch has its own BLAS handle."""


@torch.no_grad()
def blas_linear(output: Tensor, x: Tensor, weights: Tensor) -> None:
    check_dense("hidden_states", x)
    check_beside("weights", weights, x)
    check_beside("output", output, x)
    if weights.dim() != 2 or weights.shape[1:] != x.shape[-1:]:
        raise ValueError(
            f"weights has shape {tuple(weights.shape)}, which does not fit {tuple(x.shape)}."
        )
    check_shape("output", output, *x.shape[:-1], len(weights))
    if not x.dtype == weights.dtype == output.dtype:
        raise TypeError(f"The types {x.dtype}, {weights.dtype} and {output.dtype} must be one.")
    output.copy_(by_torch(x, weights.t()))
