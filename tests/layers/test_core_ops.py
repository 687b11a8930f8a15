"""inference_core_ops and spatial_inference."""

import pytest
import torch
from _deepwheel import ops
from torch.nn import functional

from ..support.places import PLACES, run_in
from .bert import assert_near

core, spatial = ops.load("inference_core_ops"), ops.load("spatial_inference")
widths = pytest.mark.parametrize("width", [1, 67, 300])


def gelu(x):
    return functional.gelu(x, approximate="tanh")


def randoms(dtype, *shapes):
    return [torch.randn(shape).to(dtype) for shape in shapes]


@widths
def test_activations_agree_with_float64(place, dtype, width):
    plain = {0: gelu, 1: functional.relu, 2: functional.silu, 6: torch.clone}
    x, bias = randoms(dtype, (3, 2 * width), (2 * width,))
    for given in (bias, None):
        exact = x.double() + (0 if given is None else given)
        for code, function in plain.items():
            core.bias_activation(result := x.clone(), given, code)
            assert_near(result, function(exact))
        for code in (3, 4, 5):
            core.gated_activation(result := x.new_empty(3, width), x, given, code)
            assert_near(result, plain[code - 3](exact[:, ::2]) * exact[:, 1::2])


@widths
@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.by_release
@pytest.mark.by_system
def test_norms_agree_with_float64(place, dtype, width, is_in_place):
    given, residual, gain, shift = randoms(dtype, (3, width), (3, width), (width,), (width,))
    both = given.double() + residual

    def layer(x):
        return functional.layer_norm(x.double(), (width,), gain.double(), shift.double(), 0.1)

    def rms(x):
        return x * (x.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * gain

    cases = [
        (lambda: core.layer_norm(out, x, gain, shift, 0.1), layer(given), None),
        (lambda: core.rms_norm(out, x, gain, 0.1), rms(given), None),
        (lambda: core.post_layer_norm(out, x, y, gain, shift, 0.1), layer(both), None),
        (lambda: core.pre_layer_norm(total, out, x, y, gain, shift, 0.1), layer(both), both),
        (lambda: core.rms_pre_norm(out, total, x, y, gain, 0.1), rms(both), both),
    ]
    for call, expected, expected_total in cases:
        x, y = given.clone(), residual.clone()
        out, total = (x, y) if is_in_place else (x.new_empty(width, 3).t() for _ in range(2))
        call()
        assert_near(out, expected)
        if expected_total is not None:
            assert_near(total, expected_total)


def test_a_plain_matmul(device):
    x, weights, out = randoms(torch.float32, (2, 3, 5), (7, 5), (2, 3, 7))
    core.blas_linear(out, x, weights)
    assert_near(out, x.double() @ weights.double().t())


@pytest.fixture(params=PLACES)
def fp6_place(request, tokens):
    """Few rows take our matmul, and many our dequantizer."""
    yield from run_in(request.param, "inference_calls" if tokens < 16 else "quantizer_calls")


@pytest.mark.parametrize(("tokens", "outputs"), [(1, 2), (3, 31), (40, 300)])
def test_fp6_agrees_with_float64(fp6_place, tokens, outputs):
    normal = [m * 2.0**e for e in range(-2, 5) for m in (1, 1.25, 1.5, 1.75)]
    values = torch.tensor([0, 0.0625, 0.125, 0.1875, *normal])
    weight = torch.cat([values, -values])[torch.rand(outputs, 64).argsort()].half()
    x, scales, out = randoms(torch.float16, (tokens, 64), (outputs, 1), (tokens, outputs))
    packed = core.preprocess_weight(weight)
    assert sum(each.nbytes for each in packed) == weight.numel() * 6 // 8
    core.cuda_wf6af16_linear(out, x, *packed, scales, None, outputs, tokens, 64, 1)
    assert_near(out, x.double() @ (weight.double() * scales).t())


@pytest.mark.parametrize("shape", [(2, 37, 3, 5), (1, 1, 1, 1), (2, 7, 67)])
@pytest.mark.parametrize("is_channels_last", [True, False])
@pytest.mark.by_release
@pytest.mark.by_system
def test_spatial_agrees_with_float64(place, dtype, shape, is_channels_last):
    from deepspeed.ops.transformer.inference.bias_add import nhwc_bias_add

    is_image = len(shape) == 4
    channels = (shape[1] if is_image else shape[-1],)
    x, other, first, second = randoms(dtype, shape, shape, channels, channels)
    if is_image and is_channels_last:
        x, other = (each.contiguous(memory_format=torch.channels_last) for each in (x, other))
    a, b = (each.double().view(-1, *[1, 1] * is_image) for each in (first, second))
    assert_near(nhwc_bias_add(x, first), x + a)
    assert_near(nhwc_bias_add(x, first, other), x + a + other)
    assert_near(result := nhwc_bias_add(x, first, other, second), x + a + other + b)
    assert result.stride() == x.stride()


def test_what_does_not_fit_is_refused():
    x, row, short = torch.ones(2, 16), torch.ones(16), torch.ones(15)
    packed, out = core.preprocess_weight(torch.ones(3, 16)), torch.zeros(2, 3)
    fp6_rest = (torch.ones(3), None, 3, 2, 16, 1)
    cases = [
        (ValueError, "activation is 3", lambda: core.bias_activation(x, row, 3)),
        (ValueError, "bias has shape", lambda: core.bias_activation(x, short, 0)),
        (ValueError, "even width", lambda: core.gated_activation(out, x[:, 1:], None, 3)),
        (ValueError, "output has shape", lambda: core.gated_activation(out, x, None, 3)),
        (ValueError, "output has shape", lambda: core.rms_norm(out, x, row, 0.1)),
        (TypeError, "beta must be", lambda: core.layer_norm(x, x, row, None, 0.1)),
        (TypeError, "int64", lambda: core.layer_norm(x, x.long(), row, row, 0.1)),
        (ValueError, "residual's output", lambda: core.rms_pre_norm(x, out, x, x, row, 0.1)),
        (ValueError, "does not fit", lambda: core.blas_linear(out, x, torch.ones(3, 15))),
        (TypeError, "must be one", lambda: core.blas_linear(out.half(), x, torch.ones(3, 16))),
        *(
            (ValueError, "no FP6", lambda v=v: core.preprocess_weight(x * v))
            for v in (1.1, 32, torch.nan)
        ),
        (
            ValueError,
            "stock's layout",
            lambda: core.cuda_wf6af16_linear(out, x, *map(torch.flatten, packed), *fp6_rest),
        ),
        (ValueError, "bias has shape", lambda: spatial.nhwc_bias_add(x[None], short)),
        (ValueError, "other has shape", lambda: spatial.nhwc_bias_add_add(x[None], row, out)),
    ]
    for kind, message, call in cases:
        with pytest.raises(kind, match=message):
            call()
    assert (x.min(), x.max(), out.any()) == (1, 1, False)
