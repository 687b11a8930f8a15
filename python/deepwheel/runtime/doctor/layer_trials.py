"""A small test of each op that works on activations.

Each returns a name, the op's result, and a float64 reference.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Outcome = tuple[str, Tensor, Tensor]
ONLY_MOVE_VALUES = ("ragged_ops", "random_ltd")


def _random(*shapes: tuple[int, ...]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) / 8 for shape in shapes]


def _matmul(op: Any, device: str) -> Outcome:
    x, weight = (each / 2 for each in _random((1, 2, 515), (999, 515)))
    result = op.vector_matmul_fp32(x.to(device), weight.to(device), False, None, False, True)
    return "vector_matmul_fp32", result, x.double() @ weight.double().t()


def _norm(op: Any, device: str) -> Outcome:
    x, gain, shift = _random((9, 515), (515,), (515,))
    result = torch.empty_like(x, device=device)
    op.layer_norm(result, x.to(device), gain.to(device), shift.to(device), 1e-5)
    expected = functional.layer_norm(x.double(), (515,), gain.double(), shift.double())
    return "layer_norm", result, expected


def _image(op: Any, device: str) -> Outcome:
    image, bias = _random((2, 37, 5, 3), (37,))
    result = op.nhwc_bias_add(image.to(device, memory_format=torch.channels_last), bias.to(device))
    return "nhwc_bias_add", result, image.double() + bias.view(-1, 1, 1)


def _tokens(op: Any, device: str) -> Outcome:
    [x] = _random((1, 9, 5))
    [chosen] = op.token_sort_(torch.tensor([[[7, 1, 4]]], dtype=torch.int32, device=device), 9)
    return "token_gather", op.token_gather(x.to(device), chosen, True), x[:, 1::3].double()


def _view(op: Any, device: str) -> Outcome:
    [x] = _random((20,))
    result = op.allocate_view_on(torch.empty(3, 4), x.to(device), 8)
    return "allocate_view_on", result, x[2:14].view(3, 4).double()


def _layer(op: Any, device: str) -> Outcome:
    """Tests the gradient of a pre-norm BERT layer with one head.

    One random matrix and one random vector serve as all of its weights.
    """
    x, w, b = _random((2, 5, 19), (19, 19), (19,))
    weights = [
        each.to(device) for each in (w.repeat(3, 1), b.repeat(3), w, b, b, b, w, b, w, b, b, b)
    ]
    unused_id = -2
    op.create_transformer_layer_fp32(unused_id, 2, 19, 1, 19, 0, 0, 1e-5, -1, True, *[False] * 5)
    y, *kept = op.forward_fp32(unused_id, x.to(device), None, *weights, True, True, *[False] * 3)
    gradient, *_ = op.backward_fp32(unused_id, y, y, *kept, x, None, *weights)

    x, w, b = x.double().requires_grad_(), w.double(), b.double()

    def first_half(values: Tensor) -> Tensor:
        return functional.linear(functional.layer_norm(values, (19,), b, b), w, b)

    query = first_half(x)
    middle = x + functional.linear((query @ query.mT / 19**0.5).softmax(-1) @ query, w, b)
    last = middle + functional.linear(functional.gelu(first_half(middle), approximate="tanh"), w, b)
    [expected] = torch.autograd.grad(last, x, last.detach())
    return "a layer's gradient", gradient, expected


def _evoformer(op: Any, device: str) -> Outcome:
    x, mask, pair = _random((1, 3, 19, 2, 8), (1, 3, 1, 1, 19), (1, 1, 2, 19, 19))
    result = torch.empty_like(x, device=device)
    op.attention(*(each.to(device) for each in (x, x, x, mask, pair)), result, None)
    heads = x.double().transpose(2, 3)
    expected = (heads @ heads.mT / 8**0.5 + mask + pair).softmax(-1) @ heads
    return "attention", result, expected.transpose(2, 3)


def _sparse(op: Any, device: str) -> Outcome:
    [x] = _random((1, 2, 16, 16))
    result = op.Softmax(torch.ones(1, 1, 2), 16)(x.to(device, copy=True))
    expected = torch.split(torch.cat(x[0].double().unbind(), dim=1).softmax(-1), 16, dim=1)
    return "Softmax", result[0], torch.stack(expected)


TRIALS: dict[str, Callable[[Any, str], Outcome]] = {
    "evoformer_attn": _evoformer,
    "inference_core_ops": _norm,
    "ragged_ops": _view,
    "random_ltd": _tokens,
    "sparse_attn": _sparse,
    "spatial_inference": _image,
    "stochastic_transformer": _layer,
    "transformer": _layer,
    "transformer_inference": _matmul,
}
