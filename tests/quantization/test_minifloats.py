import random

import pytest
import torch
from _deepwheel.native import executor, library
from _deepwheel.quantized import codec
from deepspeed.ops.op_builder import FPQuantizerBuilder

from .reference import DTYPES, FORMATS, bits_of, decoded, group_bytes, parsed, values_of
from .runs import quantizer

every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(params=[True, False], ids=["zero", "no-zero"])
def has_zero(request, monkeypatch):
    monkeypatch.setattr(codec, "minifloats_have_zero", request.param)
    return request.param


def settings(name):
    return {"q_bits": bits_of(name), "q_mantisa_bits": FORMATS[name][1]}


def spread_out(groups, size, dtype):
    """Magnitudes of every order, within each group and between groups."""
    orders = torch.randint(-20, 1, (groups, size)) + torch.randint(-4, 12, (groups, 1))
    return (torch.randn(groups, size) * 2.0**orders).to(dtype)


@every_format
@pytest.mark.by_release
def test_every_code_decodes(any_place, name, has_zero):
    bits, scales = bits_of(name), (1.0, 2.0**-10 * 0.7)
    packed = torch.tensor([group_bytes(range(2**bits), s, bits) for s in scales], dtype=torch.uint8)
    expected = decoded(packed, name, has_zero)
    assert expected.max() == FORMATS[name][2]
    for dtype in DTYPES:
        out = torch.empty(expected.shape, dtype=dtype)
        FPQuantizerBuilder().load().dequantize(out, packed, 2**bits, *FORMATS[name][1::-1])
        assert torch.equal(out, expected.float().to(dtype))
        assert torch.equal(out.signbit(), expected.signbit())


@every_format
def test_every_value_encodes_as_itself_and_ties_go_away_from_zero(any_place, name, has_zero):
    exact = torch.tensor(values_of(name, has_zero))
    half, codes = len(exact) // 2, torch.arange(len(exact))
    above = torch.where(codes % half < half - 1, codes + 1, codes)
    ties = (exact + exact[above]) / 2
    below_ties = torch.where(above > codes, ties * (1 - 2**-12), ties)
    packed = quantizer(len(exact)).quantize(
        torch.stack([exact, ties, below_ties]), **settings(name)
    )
    found, scales = parsed(packed, name)
    assert torch.equal(found, torch.stack([codes, above, codes]))
    assert scales.eq(1).all()


@every_format
@pytest.mark.by_release
@pytest.mark.by_system
def test_round_trips_give_the_nearest_value(any_place, name, has_zero):
    choose = random.Random(name)
    sizes = torch.tensor(values_of(name, has_zero), dtype=torch.float64).abs().unique()
    for dtype in DTYPES:
        for size in (8, 8 * choose.randrange(2, 40), 512, 2056):
            values, each = spread_out(choose.randrange(1, 11), size, dtype), quantizer(size)
            packed = each.quantize(values, **settings(name))
            exact, scales = decoded(packed, name, has_zero), parsed(packed, name)[1]
            largest = values.double().abs().amax(1, keepdim=True)
            torch.testing.assert_close(scales, largest / FORMATS[name][2], rtol=1e-7, atol=0)

            wanted = values.double().abs() / scales
            upper = torch.searchsorted(sizes, wanted).clamp(1, len(sizes) - 1)
            best = torch.minimum((sizes[upper] - wanted).abs(), (sizes[upper - 1] - wanted).abs())
            assert ((exact - values).abs() / scales <= best + 1e-6 * (wanted + sizes[1])).all()
            assert torch.equal(each.dequantize(packed, **settings(name)), exact.float().to(dtype))


@every_format
@pytest.mark.parametrize("stochastic", [False, True])
def test_plain_torch_gives_the_same_bytes(place, name, has_zero, stochastic, monkeypatch):
    def packed(values):
        torch.manual_seed(5)
        return quantizer(136).quantize(values, stochastic_mode=stochastic, **settings(name))

    for dtype in DTYPES:
        values, limits = spread_out(20, 136, dtype), torch.finfo(dtype)
        values[0], values[1, 3], values[2, 4], values[3, 5] = 0, torch.nan, -torch.inf, limits.max
        values[4] = torch.arange(136) * limits.tiny * limits.eps
        ours = packed(values)
        with monkeypatch.context() as patch:
            patch.setattr(executor, "is_supported", lambda device: False)
            assert torch.equal(packed(values), ours)


@pytest.mark.by_system
def test_every_instruction_set_and_number_of_threads_gives_the_same_bytes(monkeypatch):
    values, threads, results = spread_out(400, 520, torch.bfloat16), torch.get_num_threads(), []
    for count, name in enumerate(library.info().instruction_sets, 1):
        monkeypatch.setattr(library, "instruction_set", lambda name=name: name)
        torch.set_num_threads(count)
        torch.manual_seed(1)
        each = quantizer(520)
        packed = [each.quantize(values, stochastic_mode=mode) for mode in (False, True)]
        results.append([*packed, each.dequantize(packed[0])])
    torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@every_format
def test_zeros_stay_small_and_what_is_not_finite_stays_so(any_place, name, has_zero):
    values = torch.ones(6, 16)
    values[0], values[1, 0], values[5] = 0, 0, 1e-44
    values[2, 7], values[3, 0], values[4, 15] = torch.nan, torch.inf, -torch.inf
    each = quantizer(16)
    back = each.dequantize(each.quantize(values, **settings(name)), **settings(name))
    assert back[0].eq(0).all()
    assert back[1, 0].item() == pytest.approx(values_of(name, has_zero)[0] / FORMATS[name][2])
    assert back[2:5].isnan().all()
    assert back[5].abs().max() < 1e-37


@pytest.mark.parametrize("name", ["e2m1", "e4m3"])
def test_stochastic_rounding_is_unbiased_and_follows_the_seed(place, name):
    top, each = FORMATS[name][2], quantizer(8)
    values = torch.tensor([top, -top * 0.93, 1.2, -2.1, 0.6, 1.01, 3.9, 4]).repeat(20_000, 1)

    def rounded(seed):
        if seed is not None:
            torch.manual_seed(seed)
        packed = each.quantize(values, stochastic_mode=True, **settings(name))
        return each.dequantize(packed, **settings(name))

    first = rounded(1)
    torch.testing.assert_close(first.mean(0), values[0], rtol=0.01, atol=0)
    assert [len(column.unique()) for column in first.t()] == [1, 2, 2, 2, 2, 2, 2, 1]
    assert abs(torch.corrcoef(first[:, 2:4].t())[0, 1]) < 0.03
    assert not torch.equal(rounded(None), first)
    assert torch.equal(rounded(1), first)


@every_format
@pytest.mark.parametrize("shape", [(6, 3, 16), (4, 5, 4), (8, 3, 1), (2, 1, 4104)])
@pytest.mark.by_release
def test_selected_slices(any_place, name, shape):
    each, values = quantizer(8), torch.randn(shape).bfloat16()
    packed = each.quantize(values, **settings(name))
    whole = decoded(packed, name, each.has_zero).float().bfloat16().view(shape)
    for indexes in ([1, 0, 1, shape[0] - 1], []):
        for dtype in (torch.int32, torch.int64):
            given = torch.tensor(indexes, dtype=dtype)
            selected = each.selective_dequantize(packed, given, **settings(name))
            assert torch.equal(selected, whole[indexes])
    for index in (-1, shape[0], 2**32):
        with pytest.raises(IndexError, match=f"has {index}, but must be in range"):
            each.selective_dequantize(packed, torch.tensor([0, index]), **settings(name))


@pytest.mark.by_release
def test_codes_and_scales_apart(any_place):
    each, values = quantizer(32), torch.randn(3, 2, 64).half()
    whole = each.dequantize(each.quantize(values))
    codes, scales = each.quantize(values, return_meta_tensor=True)
    assert (codes.shape, scales.shape) == (values.shape, (12, 4))
    largest = values.view(12, 32).float().abs().amax(1, keepdim=True)
    torch.testing.assert_close(each.get_scales(), largest / 480)
    assert each.get_scales().data_ptr() == scales.data_ptr()
    for given in (scales, each.get_scales()):
        assert torch.equal(each.dequantize(codes, scale=given), whole)
        assert torch.equal(
            each.selective_dequantize(codes, torch.tensor([2]), scale=given), whole[2:]
        )


def test_views_with_gaps_or_at_odd_addresses(place):
    op, values = FPQuantizerBuilder().load(), torch.randn(16, 24).bfloat16().t()
    each = quantizer(16)
    expected = each.quantize(values.contiguous())
    memory = torch.full((expected.numel() + 2,), 7, dtype=torch.uint8)
    packed = op.quantize(memory[1:-1].view(expected.shape), values, 16, False, 8, 3)
    assert torch.equal(packed, expected)
    assert memory[0] == memory[-1] == 7
    for out in (torch.empty_like(values), values.new_empty(385)[1:].view(24, 16)):
        assert each.dequantize(packed, out) is out
        assert torch.equal(out, each.dequantize(expected))


def test_an_empty_tensor():
    each = quantizer(8)
    assert each.dequantize(each.quantize(torch.empty(0, 8))).shape == (0, 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q, p: q.quantize(torch.ones(65)), ValueError, "divisible by group_size 32"),
        (lambda q, p: quantizer(12).quantize(torch.ones(24)), ValueError, "divisible by 8"),
        (lambda q, p: quantizer(0).quantize(torch.ones(24)), ValueError, "must be positive"),
        (lambda q, p: q.quantize(torch.ones(32), q_bits=5), ValueError, "4, 6, 8 or 12"),
        (lambda q, p: q.quantize(torch.ones(32), q_mantisa_bits=4), ValueError, "2 or 3"),
        (lambda q, p: q.quantize(torch.ones(32).double()), TypeError, "float64"),
        (lambda q, p: q.quantize(torch.ones(32, device="meta")), ValueError, "meta"),
        (lambda q, p: q.quantize(p.float(), 4, 1, False, True), ValueError, "needs q_bits=8"),
        (lambda q, p: q.dequantize(p[:, :-1]), ValueError, "damaged"),
        (lambda q, p: q.dequantize(p[:-1]), ValueError, "holds 96 values, but 128"),
        (lambda q, p: q.dequantize(p, q_bits=4), ValueError, "other settings"),
        (lambda q, p: q.dequantize(p.char()), TypeError, "must be torch.uint8"),
        (lambda q, p: q.dequantize(p, torch.empty(127)), ValueError, "but 127"),
        (lambda q, p: q.dequantize(p, torch.empty(1).expand(128)), ValueError, "expanded"),
        (lambda q, p: q.dequantize(p[:, :32], scale=p[:3, 32:]), ValueError, "one float32 each"),
        (lambda q, p: quantizer(32).dequantize(p), ValueError, "has quantized nothing"),
        (lambda q, p: q.selective_dequantize(p[:3], torch.tensor([0])), ValueError, "holds 96"),
        (lambda q, p: q.selective_dequantize(p, torch.tensor([0.0])), TypeError, "int32"),
        (lambda q, p: q.selective_dequantize(p, torch.tensor([[0]])), ValueError, "one index"),
        (lambda q, p: q.get_scales(), ValueError, "no scales yet"),
    ],
)
@pytest.mark.by_release
def test_a_mistake_is_named_and_changes_nothing(call, error, message):
    each = quantizer(32)
    packed = each.quantize(torch.randn(4, 1, 32))
    before = each.dequantize(packed)
    with pytest.raises(error, match=message):
        call(each, packed)
    assert torch.equal(each.dequantize(packed), before)
