"""DeepSpeed's spatial_inference op: adds biases and residuals to images.

It is fastest when they are channels-last.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..native.rowwise import Term, map_rows
from ..native.tensors import check_beside, check_dense, check_shape
from .inference.pointwise import per_column


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1) if x.dim() == 4 else x


def _sum(x: Tensor, other: Tensor | None, **biases: Tensor) -> Tensor:
    check_dense("input", x)
    rows = _channels_last(x)
    terms = [Term("input", rows), *(per_column(name, each, rows) for name, each in biases.items())]
    if other is not None:
        check_beside("other", other, x)
        check_shape("other", other, *x.shape)
        terms.append(Term("other", _channels_last(other)))
    out = torch.empty_like(x)
    map_rows(terms, out=_channels_last(out))
    return out


def nhwc_bias_add(x: Tensor, bias: Tensor) -> Tensor:
    return _sum(x, None, bias=bias)


def nhwc_bias_add_add(x: Tensor, bias: Tensor, other: Tensor) -> Tensor:
    check_dense("other", other)
    return _sum(x, other, bias=bias)


def nhwc_bias_add_bias_add(x: Tensor, bias: Tensor, other: Tensor, other_bias: Tensor) -> Tensor:
    check_dense("other", other)
    return _sum(x, other, bias=bias, other_bias=other_bias)
