import itertools

import pytest
import torch
from deepspeed.ops.op_builder import QuantizerBuilder

from .reference import DTYPES

every_kind = pytest.mark.parametrize("kind", ["Symmetric", "Asymmetric"])
both_widths = pytest.mark.parametrize("bits", [4, 8])


@pytest.fixture
def op():
    return QuantizerBuilder().load()


def levels_in(codes, bits):
    codes = codes.flatten().long()
    return codes if bits == 8 else torch.stack([codes >> 4, (codes + 8) % 16 - 8], 1).flatten()


def meaning(codes, parameters, bits):
    values = levels_in(codes, bits).view(len(parameters), -1) * parameters[:, :1].double()
    return values + parameters[:, 1:].sum(1, keepdim=True)


def check(codes, parameters, groups, bits, kind):
    """They are DeepSpeed's grid for each row of `groups`, and the nearest levels on it."""
    groups = groups.double()
    low, high = groups.aminmax(dim=1, keepdim=True)
    if kind == "Symmetric":
        high = torch.maximum(high, -low)
        low = -high
    step, middle = torch.where(high > low, (high - low) / 2**bits, 1), (high + low) / 2
    expected = step if kind == "Symmetric" else torch.cat([step, middle], 1)
    torch.testing.assert_close(parameters, expected.float(), rtol=1e-5, atol=1e-6)
    exact = ((groups - middle) / step).clamp(max=2 ** (bits - 1) - 1)
    assert codes.dtype == torch.int8
    assert (levels_in(codes, bits).view(groups.shape) - exact).abs().max() <= 0.5001


@every_kind
@both_widths
def test_round_trips(place, op, bits, kind):
    for dtype, size in zip(itertools.cycle(DTYPES), (2, 30, 64, 258, 1000, 20_002)):
        values = (torch.randn(5, size) + torch.randn(5, 1)).to(dtype)
        values[1], values[2] = 0, 3
        codes, parameters = op.quantize(values, 5, bits, getattr(op, kind))
        assert codes.shape == (5, size * bits // 8)
        check(codes, parameters, values, bits, kind)
        arguments, expected = (
            (codes, parameters, 5, bits, getattr(op, kind)),
            meaning(codes, parameters, bits),
        )
        torch.testing.assert_close(op.dequantize_fp32(*arguments), expected.float())
        torch.testing.assert_close(op.dequantize(*arguments), expected.half())


def test_ties_go_to_even_and_the_first_of_a_pair_is_the_high_nibble(place, op):
    values = torch.tensor([-8, 8, 0.5, 1.5, -2.5, 3])
    codes, _ = op.quantize(values, 1, 4, op.QuantizationType.Symmetric)
    assert codes.view(torch.uint8).tolist() == [0x87, 0x02, 0xE3]


@every_kind
def test_what_is_not_finite_stays_so(place, op, kind):
    values = torch.randn(8, 70)
    for row, (column, value) in enumerate(itertools.product((0, 69), ("nan", "inf", "-inf"))):
        values[row, column] = float(value)
    values[6, :2] = torch.tensor([3e38, -3e38])
    settings = 8, 8, getattr(op, kind)
    rounding = op.ds_quantize_fp32 if kind == "Symmetric" else op.ds_quantize_asym_fp32
    back = op.dequantize_fp32(*op.quantize(values, *settings), *settings)
    for result in (back, rounding(values, 8, 8)):
        assert result[:6].isnan().all()
        assert result[7].isfinite().all()
    assert back[6].isfinite().all()


@both_widths
def test_unsigned_codes(place, op, bits):
    codes = torch.randint(256, (6, 40), dtype=torch.uint8)
    scales, minimums = (torch.rand(6, 1) * 50 + 1).half(), torch.randn(6, 1).half()
    levels = codes if bits == 8 else torch.stack([codes // 16, codes % 16], 2).flatten(1)
    function = getattr(op, f"dequantize_int{bits}_to_half_experimental")
    actual = function(codes, scales, minimums, 6, levels.shape[1])
    torch.testing.assert_close(actual, (levels / scales.double() + minimums).half())


@pytest.mark.parametrize("bits", [1, 4, 8, 16])
@pytest.mark.parametrize("name", ["quantize_fp32", "quantize_asym_fp32", "quantize_asym_fp16"])
def test_rounding_in_place(place, op, name, bits):
    values = torch.randn(130, 3, dtype=torch.half if "16" in name else None).t()
    before = values.double()
    low, high = before.aminmax(dim=1, keepdim=True)
    if "asym" in name:
        step = (high - low + 1e-5) / 2**bits
        exact, origin = (before - low) / step, low
    else:
        step = (2 * torch.maximum(high, -low) + 1e-5) / 2**bits
        exact, origin = (before / step).clamp(max=2 ** (bits - 1) - 1), 0
    assert getattr(op, f"ds_{name}")(values, 3, bits) is values
    is_clear = (exact % 1 - 0.5).abs() > 0.02
    expected = (exact.round() * step + origin).to(values.dtype)
    torch.testing.assert_close(values[is_clear], expected[is_clear])


@pytest.mark.parametrize("name", ["ds_sr_quantize_fp32", "ds_sr_quantize_asym_fp32"])
def test_stochastic_rounding_is_unbiased_and_follows_the_seed(place, op, name):
    row, results = torch.tensor([-4, 3, 0.1, 1.26, -0.7]), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(getattr(op, name)(row.repeat(8000, 1), 4, 4))
    torch.testing.assert_close(results[0].mean(0), row, rtol=0, atol=0.012)
    assert len(results[0][:, 2].unique()) == 2
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])


def swizzled(groups, stages, nodes, devices):
    each = len(groups) // (stages * nodes * devices)
    order = itertools.product(range(stages), range(devices), range(nodes), range(each))
    return groups[[((n * devices + d) * stages + s) * each + i for s, d, n, i in order]]


@every_kind
@both_widths
def test_the_two_stages_of_a_quantized_reduction(place, op, bits, kind):
    values, settings = torch.randn(48, 20).half(), (bits, getattr(op, kind))
    codes, parameters = op.swizzle_quant(values, 48, *settings, 2, 3, 4)
    assert codes.dim() == 1
    check(codes, parameters, swizzled(values, 2, 3, 4), bits, kind)

    total = meaning(codes, parameters, bits).view(4, -1).sum(0)
    for groups in (12, 5):
        reduced = op.quantized_reduction(codes, parameters, 48, groups, *settings, 4)
        check(*reduced, total.view(groups, -1), bits, kind)


@every_kind
def test_error_feedback(place, op, kind):
    values, settings = torch.randn(12, 20).half(), (4, getattr(op, kind))

    def check_feedback(function, error, exact):
        before = error.double().view(exact.shape)
        codes, parameters = function(error)
        check(codes, parameters, exact + before, 4, kind)
        lost = exact + before - meaning(codes, parameters, 4)
        expected = (0.8 * before + 0.2 * lost).half().flatten()
        torch.testing.assert_close(error, expected, rtol=1e-3, atol=1e-4)
        return codes, parameters

    first = check_feedback(
        lambda error: op.loco_swizzle_quant(values, error, 0.8, 12, *settings, 1, 2, 3),
        torch.randn(240).half() / 8,
        swizzled(values, 1, 2, 3),
    )
    check_feedback(
        lambda error: op.loco_quantized_reduction(*first, error, 0.8, 12, 4, *settings, 3),
        torch.randn(80).half() / 8,
        meaning(*first, 4).view(3, 4, 20).sum(0),
    )


@pytest.mark.by_release
@pytest.mark.by_system
def test_deepspeeds_own_callers(place):
    from deepspeed.runtime.zero.partition_parameters import CUDAQuantizer

    torch.manual_seed(0)
    values, quantizer = torch.randn(48_000).half(), CUDAQuantizer()
    values[0] = 4.27  # It is clamped, and its level then rounds away from it in float16.
    codes, steps = quantizer.quantize(values)
    groups = values.double().view(len(steps), -1)
    back = quantizer.dequantize(codes, steps).double().view_as(groups)
    # A group's largest magnitude is 128 steps, but the top level is 127.
    step = groups.abs().amax(1, keepdim=True) / 128
    to_level = torch.maximum(step * 0.5001, groups - 127 * step)
    to_float16 = back.abs() * torch.finfo(torch.float16).eps / 2
    assert ((back - groups).abs() <= to_level + to_float16).all()


CODES, STEPS = torch.zeros(4, 8, dtype=torch.int8), torch.ones(4, 1)


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("quantize", (torch.ones(30), 4, 8, 0), ValueError, "groups is 4, but must divide"),
        ("quantize", (torch.ones(30), 0, 8, 0), ValueError, "groups is 0"),
        ("quantize", (torch.ones(30), 2, 4, 0), ValueError, "multiple of 2"),
        ("quantize", (torch.ones(2, 3), 1, 4, 0), ValueError, "last dimension"),
        ("quantize", (torch.ones(30), 2, 6, 0), ValueError, "4 or 8"),
        ("quantize", (torch.ones(30), 2, 8, 2), ValueError, "QuantizationType"),
        ("quantize", (CODES, 2, 8, 0), TypeError, "int8"),
        ("dequantize", (CODES, STEPS, 4, 8, 1), ValueError, r"need \(4, 2\)"),
        ("dequantize", (CODES, STEPS.half(), 4, 8, 0), TypeError, "float32"),
        ("dequantize", (CODES.float(), STEPS, 4, 8, 0), TypeError, "must be torch.int8"),
        ("swizzle_quant", (torch.ones(32), 4, 8, 0, 1, 2, 4), ValueError, "devices_per_node is 4"),
        ("quantized_reduction", (CODES, STEPS, 4, 1, 8, 0, 8), ValueError, "devices_per_node is 8"),
        (
            "dequantize_int8_to_half_experimental",
            (CODES, STEPS, STEPS, 4, 16),
            ValueError,
            "64 codes",
        ),
        (
            "loco_swizzle_quant",
            (torch.ones(8), STEPS, 0.5, 1, 8, 0, 1, 1, 1),
            ValueError,
            "4 values",
        ),
        ("ds_quantize_fp32", (torch.ones(8), 1, 23), ValueError, "between 1 and 22"),
    ],
)
def test_a_mistake_is_named(op, name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(op, name)(*arguments)
