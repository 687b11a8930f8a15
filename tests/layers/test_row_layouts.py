"""The row kernels agree with float64 for every layout, and so in each kernel that a GPU picks."""

import random

import pytest
import torch
from _deepwheel.native.abi import Function
from _deepwheel.native.backward import backward_rows
from _deepwheel.native.rowwise import Dropout, Term, map_rows
from torch.nn import functional

from .bert import assert_near

DTYPES = torch.float32, torch.float16, torch.bfloat16
EPS = 0.1
PLAIN = {
    Function.IDENTITY: torch.clone,
    Function.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Function.GELU: functional.gelu,
    Function.RELU: functional.relu,
    Function.SILU: functional.silu,
    Function.LAYER_NORM: lambda x: functional.layer_norm(x, x.shape[-1:], eps=EPS),
    Function.RMS_NORM: lambda x: x / (x.square().mean(-1, keepdim=True) + EPS).sqrt(),
    Function.SOFTMAX: lambda x: x.softmax(-1),
}
WITH_BACKWARD = Function.IDENTITY, Function.GELU_TANH, Function.LAYER_NORM, Function.SOFTMAX
# A GPU holds a row in part of a warp, in a warp, in several, and in 1 to 4 octets for each thread.
WIDTHS = 8, 37, 72, 256, 264, 776, 2056, 4096, 4104, 8192, 8200


def mask_of(dropout, shape):
    """Returns dropout's multipliers, always by the CPU's kernel."""
    ones = torch.ones(shape, device="cpu")
    return map_rows([Term("", ones)], dropout=dropout).to(torch.empty(0).device, torch.float64)


def random_view(chance, shape, dtype=None, misfit=None):
    """Returns a view of random values, and its storage. Only a `misfit` breaks its alignment."""
    *rows, width = shape
    pad = 3 if misfit == "row stride" else chance.choice([0, 0, 8])
    start = 1 if misfit == "start" else chance.choice([0, 8])
    step = 2 if misfit == "column stride" else 1
    order = chance.sample(range(len(rows)), len(rows))
    stored = torch.Size([*(rows[axis] for axis in order), step * width + pad])
    storage = torch.randn(start + stored.numel()).to(dtype or chance.choice(DTYPES))
    view = storage[start:].view(stored).permute(*map(order.index, range(len(rows))), -1)
    return view[..., : step * width : step], storage


def check_forward(chance, function, shape, misfit=None):
    roles = ["inputs", *chance.choices(["inputs", "gain", "shift", "shift_gain"], k=5)]
    roles = roles[: chance.randint(2, 6)]
    odd_one = chance.randrange(1, len(roles) + 1)  # a term, or the output
    terms, sums = {}, {}
    for i, role in enumerate(roles):
        sizes = [*(size if i == 0 else chance.choice([size, 1]) for size in shape[:-1]), shape[-1]]
        tensor, _ = random_view(chance, sizes, misfit=misfit if i == odd_one else None)
        if i == odd_one and misfit == "one column":
            tensor = tensor[..., :1]
        term = Term("", tensor, chance.choice([1, -0.5]))
        terms.setdefault(role, []).append(term)
        sums[role] = sums.get(role, 0) + tensor.double() * term.factor
    out, storage = random_view(chance, shape, misfit=misfit if odd_one == len(roles) else None)
    total = chance.choice([None, torch.empty(shape, dtype=chance.choice(DTYPES))])
    dropout = Dropout(chance.choice([0, 0.3]), chance.getrandbits(32))
    storage.fill_(torch.nan)
    map_rows(function=function, **terms, eps=EPS, out=out, input_sum=total, dropout=dropout)

    expected = PLAIN[function](sums["inputs"]) * mask_of(dropout, shape) * sums.get("gain", 1)
    assert_near(out, expected + sums.get("shift", 0) * sums.get("shift_gain", 1), roundings=2)
    assert (~storage.isnan()).sum() == out.numel()
    if total is not None:
        assert_near(total, sums["inputs"], roundings=1)


@pytest.mark.parametrize("function", PLAIN, ids=lambda each: each.name)
def test_any_terms_and_width(place, function):
    chance = random.Random(int(function))
    for width in WIDTHS:
        rows = [chance.randint(1, 4 if width < 1000 else 2) for _ in range(chance.randint(1, 3))]
        check_forward(chance, function, (*rows, width))


@pytest.mark.parametrize("misfit", ["start", "row stride", "column stride", "one column"])
def test_one_array_that_cannot_be_vectorized(place, misfit):
    chance = random.Random(misfit)
    for function in PLAIN:
        check_forward(chance, function, (2, 3, chance.choice([8, 264])), misfit)


@pytest.mark.parametrize("width", [120, 760])
def test_enough_rows_to_fill_a_gpu(place, width):
    """A thread then takes more of a row."""
    for function in (Function.LAYER_NORM, Function.SOFTMAX):
        check_forward(random.Random(width), function, (2**20 // width + 3, width))


@pytest.mark.parametrize("width", [8, 13, 264])
@pytest.mark.parametrize("start", [0, 1, 8])
def test_interleaved_gates_and_values(place, dtype, width, start):
    both = torch.randn(start + 6 * width).to(dtype)[start:].view(3, -1)
    bias = torch.randn(2 * width).to(dtype)
    exact = both.double() + bias
    for function, first in ((Function.SILU, 0), (Function.RELU, 1), (Function.SOFTMAX, 0)):
        gates, values = ([Term("", x[..., i::2]) for x in (both, bias)] for i in (first, 1 - first))
        expected = PLAIN[function](exact[:, first::2]) * exact[:, 1 - first :: 2]
        assert_near(map_rows(gates, function, gain=values), expected, roundings=2)


@pytest.mark.parametrize("function", [Function.RELU, Function.RMS_NORM], ids=lambda each: each.name)
def test_the_inputs_sum_may_replace_any_term(place, function):
    for replaced in range(3):
        x, y, shift = tensors = [torch.randn(3, 64) for _ in range(3)]
        total = x.double() + y
        expected = PLAIN[function](total) + shift
        options = {"shift": [Term("", shift)], "eps": EPS, "input_sum": tensors[replaced]}
        assert_near(map_rows([Term("", x), Term("", y)], function, **options), expected)
        assert_near(tensors[replaced], total)


def check_backward(chance, function, rows, width, is_aligned=True):
    dtype, given = chance.choice(DTYPES), {}
    shapes = {"gradient": (rows, width), "x": (rows, width)}
    if function != Function.SOFTMAX:
        optional = {"bias": (width,), "carried": (rows, width)}
        shapes.update({name: shape for name, shape in optional.items() if chance.random() < 0.6})
    if function == Function.LAYER_NORM:
        shapes["gain"] = (width,)
    odd_one = None if is_aligned else chance.choice(list(shapes))
    for name, shape in shapes.items():
        start = int(name == odd_one)
        given[name] = torch.randn(start + torch.Size(shape).numel()).to(dtype)[start:].view(shape)
    dropout = Dropout(chance.choice([0, 0.3]), chance.getrandbits(32))

    x = (given["x"].double() + given.get("bias", 0)).requires_grad_()
    gain = given.get("gain", torch.ones(width)).double().requires_grad_()
    shift = torch.zeros_like(gain, requires_grad=True)
    result = PLAIN[function](x)
    if function == Function.SOFTMAX:
        given["x"].copy_(result.detach())
    ((result * gain + shift) * mask_of(dropout, x.shape)).backward(given["gradient"].double())
    sums = {Function.SOFTMAX: (), Function.LAYER_NORM: (shift.grad, gain.grad)}
    expected = x.grad + given.get("carried", 0), *sums.get(function, (x.grad.sum(0),))

    in_place = chance.random() < 0.5
    actual = backward_rows(function=function, **given, eps=EPS, dropout=dropout, in_place=in_place)
    assert len(actual) == len(expected)
    for ours, exact in zip(actual, expected):
        assert_near(ours, exact)


@pytest.mark.parametrize("function", WITH_BACKWARD, ids=lambda each: each.name)
def test_gradients_of_any_width(place, function):
    chance = random.Random(int(function))
    for width in WIDTHS[:-2]:
        check_backward(chance, function, chance.randint(1, 40 if width < 1000 else 3), width)
    for _ in range(4):
        check_backward(chance, function, 3, 64, is_aligned=False)


@pytest.mark.parametrize("function", WITH_BACKWARD, ids=lambda each: each.name)
def test_gradients_of_many_rows(place, function):
    """A task then has more rows than a block has teams, and the last task has fewer."""
    check_backward(random.Random(int(function)), function, 2311, 264)
