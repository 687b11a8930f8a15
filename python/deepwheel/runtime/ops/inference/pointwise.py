"""Biases, activations, residuals and norms. Each works in place if DeepSpeed's does."""

from __future__ import annotations

import torch
from torch import Tensor

from ...native.abi import Function
from ...native.rowwise import Term, map_rows
from ...native.tensors import check_beside, check_dense, check_shape

# For each of DeepSpeed's ActivationFuncType values: the function, and whether it is gated.
_ACTIVATIONS = {
    1: (Function.GELU_TANH, False),
    2: (Function.RELU, False),
    3: (Function.GELU, True),
    4: (Function.SILU, True),
}


def is_absent(tensor: Tensor | None) -> bool:
    """Whether an optional tensor was omitted. DeepSpeed passes None or one uninitialized value."""
    return tensor is None or (tensor.dim() <= 1 and tensor.numel() <= 1)


def per_column(name: str, vector: Tensor, x: Tensor, factor: float = 1.0) -> Term:
    """Checks that `vector` has one value for each column of `x`, and returns it as a Term."""
    check_dense("input", x)
    check_beside(name, vector, x)
    check_shape(name, vector.flatten(), *x.shape[-1:])
    return Term(name, vector.flatten(), factor)


def _optional(name: str, vector: Tensor | None, x: Tensor, factor: float = 1.0) -> list[Term]:
    is_placeholder = is_absent(vector) and x.shape[-1:] != (1,)
    return [] if vector is None or is_placeholder else [per_column(name, vector, x, factor)]


def alike(name: str, other: Tensor, x: Tensor, factor: float = 1.0) -> Term:
    """Checks that `other` has the shape and device of `x`, and returns it as a Term."""
    check_dense("input", x)
    check_beside(name, other, x)
    check_shape(name, other, *x.shape)
    return Term(name, other, factor)


def _in_place(x: Tensor, function: Function, *others: Term) -> Tensor:
    return map_rows([Term("input", x), *others], function, out=x)


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    return _in_place(x, Function.IDENTITY, per_column("bias", bias, x))


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return _in_place(x, Function.GELU_TANH, per_column("bias", bias, x))


def bias_relu(x: Tensor, bias: Tensor) -> Tensor:
    return _in_place(x, Function.RELU, per_column("bias", bias, x))


def bias_residual(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    terms = alike("residual", residual, x), *_optional("bias", bias, x)
    return _in_place(x, Function.IDENTITY, *terms)


def activate(x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
    """Adds the bias and applies an activation, in place unless it is gated.

    A gated activation returns activation(second half) * first half.
    """
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"The activation is {activation!r}. Use one of ActivationFuncType, 1 to 4."
        )
    function, is_gated = _ACTIVATIONS[activation]
    check_dense("input", x)
    terms = [Term("input", x), *_optional("bias", bias, x)]
    if not is_gated:
        return map_rows(terms, function, out=x)
    half, odd = divmod(x.shape[-1], 2)
    if odd:
        raise ValueError(f"A gated activation needs an even width, not {x.shape[-1]}.")
    gates = [Term(name, tensor[..., half:]) for name, tensor, _ in terms]
    return map_rows(
        gates, function, gain=[Term(name, tensor[..., :half]) for name, tensor, _ in terms]
    )


def gated_activation(x: Tensor, bias: Tensor, activation: int) -> Tensor:
    if activation not in (3, 4):
        raise ValueError(f"The activation is {activation!r}. Use GATED_GELU or GATED_SILU.")
    return activate(x, bias, activation)


def norm(
    terms: list[Term],
    gamma: Tensor,
    beta: Tensor | None,
    eps: float,
    input_sum: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Applies a layer norm to the sum of the terms, or an RMS norm if `beta` is None."""
    x = terms[0].tensor
    return map_rows(
        terms,
        Function.RMS_NORM if beta is None else Function.LAYER_NORM,
        gain=[per_column("gamma", gamma, x)],
        shift=[] if beta is None else [per_column("beta", beta, x)],
        eps=eps,
        input_sum=input_sum,
        out=out,
    )


def _with_residual(x: Tensor, bias: Tensor | None, residual: Tensor) -> list[Term]:
    return [Term("input", x), alike("residual", residual, x), *_optional("bias", bias, x)]


def required(beta: Tensor) -> Tensor:
    """Checks that a layer norm has its `beta`, since norm() would take None to mean an RMS norm."""
    check_dense("beta", beta)
    return beta


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    return norm([Term("input", x)], gamma, required(beta), eps)


def layer_norm_residual(
    x: Tensor, bias: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, eps: float
) -> Tensor:
    return norm(_with_residual(x, bias, residual), gamma, required(beta), eps)


def layer_norm_residual_store_pre_ln_res(
    x: Tensor, bias: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, eps: float
) -> list[Tensor]:
    terms, total = _with_residual(x, bias, residual), x.new_empty(x.shape)
    return [norm(terms, gamma, required(beta), eps, total), total]


def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> Tensor:
    return norm([Term("input", x)], gamma, None, eps)


def pre_rms_norm(x: Tensor, residual: Tensor, gamma: Tensor, eps: float) -> list[Tensor]:
    terms, total = _with_residual(x, None, residual), x.new_empty(x.shape)
    return [norm(terms, gamma, None, eps, total), total]


def vector_add(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    return map_rows([Term("a", a, gamma), alike("b", b, a)], out=a)


def residual_add_bias(
    hidden: Tensor,
    residual: Tensor,
    attention: Tensor,
    attention_bias: Tensor,
    final_bias: Tensor,
    mp_size: int,
    mlp_after_attn: bool,
    add_bias: bool,
    pre_ln: bool,
) -> Tensor:
    """Adds the MLP's output, the attention's output and their biases to `residual`, in place.

    Terms that every tensor-parallel rank holds whole are divided by `mp_size`, since the ranks'
    results get summed.
    """
    if mp_size < 1:
        raise ValueError(f"mp_size is {mp_size}, but must be 1 or more.")
    has_attention = pre_ln or not mlp_after_attn  # Otherwise the residual already includes it.
    share = 1 / mp_size
    terms = [Term("residual", residual, share), alike("hidden_state", hidden, residual)]
    terms += _optional("final_bias", final_bias, residual, share)
    if has_attention:
        terms.append(alike("attention_output", attention, residual, share if mlp_after_attn else 1))
    if has_attention and add_bias:
        terms += _optional("attention_bias", attention_bias, residual, share)
    return map_rows(terms, out=residual)


def moe_res_matmul(residual: Tensor, coef: Tensor, output: Tensor) -> Tensor:
    """Computes residual * first coefficient + output * second coefficient, in place in `output`.

    `coef` holds a pair for each token, or two concatenated vectors with a value for each column.
    """
    shift = alike("residual", residual, output)
    check_beside("coef", coef, output)
    if coef.shape != (*output.shape[:-1], 2):
        coef = coef.flatten()
        check_shape("coef", coef, 2 * output.shape[-1])
    first, second = (Term("coef", half) for half in torch.tensor_split(coef, 2, -1))
    return map_rows(
        [Term("output", output)], gain=[second], shift=[shift], shift_gain=[first], out=output
    )
