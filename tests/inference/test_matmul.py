"""Our matmul and dequantization for each format of weights, against float64."""

import random

import pytest
import torch
from _deepwheel.native import matmul
from _deepwheel.native.matmul import Matrix

pytestmark = pytest.mark.usefixtures("place")

FORMATS = [torch.float32, torch.float16, torch.bfloat16, torch.int8, "int4"]


def random_matrix(format, outputs, inputs, group_size):
    """Returns a matrix, and the values that it stands for."""
    bias = torch.randn(outputs).half()
    if format not in (torch.int8, "int4"):
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(format)
        return Matrix(weight, bias), weight.double()
    top, columns = (8, inputs + -inputs % 32) if format == "int4" else (128, inputs)
    group_size = group_size or columns
    codes = torch.randint(-top, top, (outputs, columns))
    scales = (torch.randn(outputs, columns // group_size) / top / inputs**0.5).half()
    values = (codes * scales.double().repeat_interleave(group_size, 1))[:, :inputs]
    if format == torch.int8:
        return Matrix(codes.to(format), bias, scales), values
    pairs = (codes[:, ::2] + 8) + 16 * (codes[:, 1::2] + 8)
    return Matrix(pairs.to(torch.uint8), bias, scales, inputs), values


def check(format, rows, outputs, inputs, group_size=0):
    matrix, values = random_matrix(format, outputs, inputs, group_size)
    assert matrix.is_packable()
    x = torch.randn(rows, inputs)
    expected = x.double() @ values.t() + matrix.bias.double()
    error = (matmul.linear(x, matrix, torch.float32) - expected).abs().max()
    # A CPU rounds the input to 16 bits for int8 weights, and to 8 for int4.
    assert error < {torch.int8: 3e-4, "int4": 4e-2}.get(format if x.is_cpu else None, 2e-5)
    assert torch.equal(matrix.dequantized(torch.float32), values.float())


def test_any_aligned_size_and_group():
    torch.manual_seed(0)
    draw = random.Random(0)
    for format in FORMATS:  # in one case, which the GPU check names for all their kernels
        for rows in (1, 1, 3, 9):
            size = draw.choice([32, 64, 96])
            check(format, rows, draw.randint(1, 90), size * draw.randint(1, 40), size)
        check(format, 1, 5, 9216, 32)  # more than a GPU stages at once


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_ragged_sizes(format):
    torch.manual_seed(0)
    for rows, outputs, inputs in [(1, 1, 1), (2, 7, 37), (5, 33, 2051)]:
        check(format, rows, outputs, inputs)


@pytest.mark.cuda
@pytest.mark.needs_hardware("the emulator is too slow for a matrix that fills a GPU")
@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_matrices_of_a_large_model(format):
    torch.manual_seed(0)
    for rows in (1, 4, 16):
        for outputs, inputs in [(1024, 4096), (3072, 3072), (9001, 1280), (4096, 14336)]:
            check(format, rows, outputs, inputs, 32)


def test_tensors_that_do_not_fit_together_are_noticed():
    matrix, _ = random_matrix("int4", 4, 128, 32)
    matrix.dequantized(torch.float32)
    for fault in [
        {"scales": matrix.scales[:, :3].contiguous()},
        {"scales": matrix.scales[:3]},
        {"scales": None},
        {"int4_inputs": 129},
        {"int4_inputs": 0},
        {"bias": matrix.bias[:3]},
        {"weight": matrix.weight.view(torch.int8)},
    ]:
        assert not matrix._replace(**fault).is_packable(), fault
