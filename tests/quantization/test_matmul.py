import pytest
import torch
from _deepwheel.native import library
from _deepwheel.quantized import codec, matmul
from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig
from deepspeed.ops.fp_quantizer import matmul_fp8

from . import runs
from .reference import DTYPES, FORMATS, assert_near, bits_of, decoded, weight_of


def config(name="e4m3", group_size=64):
    return QuantizationConfig(bits_of(name), FORMATS[name][1], group_size)


def check_both_ways(layer, x, name="e4m3"):
    weight, x = weight_of(layer.weight, name), x.requires_grad_()
    y = layer(x)
    assert y.dtype == x.dtype
    assert_near(y, x.double() @ weight.t())
    [gradient] = torch.autograd.grad(y, x, upstream := torch.randn_like(y))
    assert_near(gradient, upstream.double() @ weight)


@pytest.mark.parametrize("has_zero", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_few_rows(any_place, name, has_zero, monkeypatch):
    monkeypatch.setattr(codec, "minifloats_have_zero", has_zero)
    # Groups that are shorter than a row, straddle rows, hold several, and are padded.
    shapes = (
        (1, 1280, 9, 128),
        (1, 132, 35, 40),
        (2, 4, 70, 512),
        (5, 1100, 6, 72),
        (1, 576, 3, 512),
        (3, 256, 21, 64),
    )
    for index, (rows, inputs, outputs, group_size) in enumerate(shapes):
        dtype = DTYPES[index % 3]
        layer = OptimizedLinear(inputs, outputs, False, None, config(name, group_size), dtype=dtype)
        check_both_ways(layer, torch.randn(rows, inputs, dtype=dtype), name)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_widened", [False, True])
@pytest.mark.parametrize(("inputs", "outputs"), [(96, 75), (33, 200), (16, 8)])
def test_many_rows_by_tiles(place, inputs, outputs, dtype, is_widened, monkeypatch):
    monkeypatch.setattr(matmul, "TILE_VALUES", dict.fromkeys(matmul.TILE_VALUES, 1000))
    monkeypatch.setattr(matmul, "working_dtype", lambda x: torch.float32 if is_widened else dtype)
    layer = OptimizedLinear(inputs, outputs, quantization_config=config(), dtype=dtype)
    for shape in ((3, 40, inputs), (inputs,)):
        check_both_ways(layer, torch.randn(shape, dtype=dtype))


@pytest.mark.by_release
@pytest.mark.by_system
def test_the_limit_of_few_rows_on_several_threads(place):
    layer = OptimizedLinear(2112, 150, quantization_config=config(), dtype=torch.float32)
    for rows in (1, 5, 6, 7, 16, 17, 32, 33):
        check_both_ways(layer, torch.randn(2112, rows).t())
    assert layer(torch.empty(0, 2112)).shape == (0, 150)


@pytest.mark.parametrize("has_zero", [True, False])
@pytest.mark.parametrize("name", library.info().instruction_sets)
def test_every_code_times_inputs_of_any_size(name, has_zero, monkeypatch):
    monkeypatch.setattr(codec, "minifloats_have_zero", has_zero)
    monkeypatch.setattr(library, "instruction_set", lambda: name)
    layer = OptimizedLinear(64, 256, quantization_config=config(), dtype=torch.float32)
    layer.weight.data[:, :64] = (torch.arange(256)[:, None] + 5 * torch.arange(64)) % 256
    weight, sizes = weight_of(layer.weight), torch.tensor([1e-30, 1, 1e36])
    for column in range(64):
        x = torch.eye(64)[column] * sizes[:, None]
        torch.testing.assert_close(layer(x), (x.double() @ weight.t()).float(), rtol=1e-6, atol=0)
    x[0, 1], x[1, 2] = torch.nan, torch.inf
    assert layer(x).isfinite().sum(1).tolist() == [0, 0, 256]


@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.by_release
@pytest.mark.by_system
def test_matmul_fp8_uses_the_scales_that_it_is_given(any_place, rows):
    quantizer, weight = runs.quantizer(64), torch.randn(20, 96).bfloat16()
    exact = decoded(quantizer.quantize(weight), "e4m3", codec.minifloats_have_zero).view(20, 96)
    codes, scales = quantizer.quantize(weight, return_meta_tensor=True)
    floats, x = quantizer.get_scales(), torch.randn(rows, 20).bfloat16().requires_grad_()
    quantizer.quantize(torch.ones(64), return_meta_tensor=True)
    for given, factor in ((scales, 1), (floats, 1), (floats.flatten() * 2, 2)):
        y = matmul_fp8(x, codes, given, 64, quantizer)
        assert_near(y, x.double() @ exact * factor)
    assert_near(torch.autograd.grad(y.sum(), x)[0], 2 * exact.sum(1).expand(rows, 20))


@pytest.mark.parametrize("rows", [2, 100])
@pytest.mark.by_release
def test_lora_with_a_bias_under_autocast_and_in_place_changes(place, rows):
    lora = LoRAConfig(lora_r=4, lora_alpha=6)
    layer = OptimizedLinear(40, 24, True, lora, config(), torch.empty(0).device, torch.float32)
    down, up = layer.lora_weight_1.weight, layer.lora_weight_2.weight
    torch.nn.init.normal_(up, std=0.2)
    assert [each for each in layer.parameters() if each.requires_grad] == [down, up]
    x = torch.randn(rows, 40, requires_grad=True)
    exact = (
        x.double() @ (weight_of(layer.weight) + 1.5 * up.double() @ down.double()).t() + layer.bias
    )
    assert_near(y := layer(x), exact)
    gradients = (torch.autograd.grad(each.square().sum(), (x, down, up)) for each in (y, exact))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    with torch.autocast(x.device.type, torch.float16):
        y = layer(x)
    assert y.dtype == torch.float16
    assert_near(y, exact)
    plain = OptimizedLinear(40, 24, quantization_config=config())
    plain(x).relu_().sum().backward()
    assert x.grad.any()


@pytest.mark.by_release
def test_backward_keeps_no_weight(place):
    for lora in (None, LoRAConfig(lora_r=2)):
        layer = OptimizedLinear(512, 256, False, lora, QuantizationConfig(), torch.empty(0).device)
        x, saved = torch.randn(60, 512).bfloat16().requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            layer(x)
        assert all(each.numel() <= x.numel() for each in saved)
        assert layer.weight.untyped_storage().nbytes() <= 0.52 * 2 * 512 * 256
        assert not any(torch.is_tensor(each) for each in vars(layer.weight.quantizer).values())


def test_a_weight_that_is_not_finite_shows_in_the_output(place):
    layer = OptimizedLinear(64, 4, quantization_config=config())
    weight = torch.ones(4, 64)
    weight[2, 5] = torch.inf
    layer.load_state_dict({"weight": weight})
    for rows in (1, 3, 60):
        assert layer(torch.zeros(rows, 64)).isnan().tolist() == [[False, False, True, False]] * rows


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 32), ValueError, "rows of 64 values"),
        (torch.ones(64).long(), TypeError, "int64"),
        (torch.ones(64, device="meta"), ValueError, "meta"),
    ],
)
def test_a_wrong_input_is_named(x, error, message):
    with pytest.raises(error, match=message):
        OptimizedLinear(64, 4, quantization_config=config())(x)
