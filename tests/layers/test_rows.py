"""The row kernels that the layers and small ops share."""

import pytest
import torch
from _deepwheel.native.abi import Function
from _deepwheel.native.backward import backward_rows
from _deepwheel.native.rowwise import Dropout, Term, map_rows
from torch.nn import functional

from .bert import assert_near

# The CPU keeps the first 4,096 values of a row, and reads the rest again.
widths = pytest.mark.parametrize("width", [5, 64, 131, 4096, 4203])
PLAIN = {
    Function.IDENTITY: torch.clone,
    Function.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Function.LAYER_NORM: lambda x: functional.layer_norm(x, x.shape[-1:], eps=0.1),
    Function.SOFTMAX: lambda x: x.softmax(-1),
}


def term(tensor):
    return Term("", tensor)


def kept_by(dropout, shape):
    return map_rows([term(torch.ones(shape))], dropout=dropout).double()


@widths
@pytest.mark.parametrize("function", PLAIN, ids=lambda each: each.name)
def test_dense_and_strided_terms_agree_with_float64(place, dtype, width, function):
    x, y, (gain, shift) = torch.randn(3, 2, width).to(dtype)
    dropout = Dropout(0.25, 7)
    expected = PLAIN[function](x.double() + y) * kept_by(dropout, x.shape) * gain + shift
    for other in (y, y.repeat(1, 2)[:, :width], y.t().contiguous().t(), y.float()):
        settings = {"gain": [term(gain)], "shift": [term(shift)], "eps": 0.1, "dropout": dropout}
        assert_near(map_rows([term(x), term(other)], function, **settings), expected)


@pytest.mark.parametrize("offset", [-70, -1, 0, 1, 70])
def test_a_term_may_overlap_the_output(place, dtype, offset):
    memory = torch.randn(400).to(dtype)
    out, x = (memory[start : start + 210].view(3, 70) for start in (100, 100 + offset))
    expected = x.double() + out[0]
    assert_near(map_rows([term(x), term(out[0])], out=out), expected)
    expected = x.double() + out
    assert_near(map_rows([term(x), term(out)], out=out), expected)


@widths
def test_the_gradient_through_softmax_and_dropout_in_place(place, dtype, width):
    scores, gradient = torch.randn(2, 3, width).to(dtype)
    dropout, exact = Dropout(0.25, 7), scores.double().requires_grad_()
    (exact.softmax(-1) * kept_by(dropout, scores.shape)).backward(gradient.double() * width)
    gradient = gradient * width
    backward_rows(gradient, Function.SOFTMAX, scores.softmax(-1), dropout=dropout, in_place=True)
    assert_near(gradient, exact.grad)


@pytest.mark.parametrize("function", PLAIN, ids=lambda each: each.name)
@pytest.mark.parametrize("code", [0x7FFF, -1, 0x7FC0, 0x7F81], ids=hex)
def test_no_nan_is_rounded_to_a_number(place, function, code):
    x, gradient = torch.randn(2, 2, 131).bfloat16()
    x.view(torch.int16)[:, [3, 130]] = code
    assert torch.equal(map_rows([term(x)], function).isnan(), PLAIN[function](x.double()).isnan())
    gain = torch.ones_like(x[0])
    for first, second in ((x, gradient), (gradient, x))[: 1 + (function != Function.IDENTITY)]:
        assert backward_rows(first, function, second, gain=gain)[0][x.isnan()].isnan().all()
