"""Copying, moving, saving and loading quantized layers."""

import copy
import io

import pytest
import torch
from _deepwheel.quantized import codec
from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig, init_lora
from deepspeed.linear.quantization import QuantizedParameter
from deepspeed.ops.fp_quantizer import Quantizer

from .reference import assert_near, weight_of

pytestmark = pytest.mark.by_release
CONFIG = QuantizationConfig(group_size=64)


@pytest.fixture(params=[None, LoRAConfig(lora_r=2)], ids=["quantized", "lora"])
def make(request):
    def make(config=CONFIG, shape=(20, 30)):
        layer = OptimizedLinear(*shape, True, request.param, config, torch.empty(0).device)
        if request.param:
            torch.nn.init.normal_(layer.lora_weight_2.weight, std=0.01)
        return layer

    return make


def output(layer):
    return layer(torch.linspace(-1, 1, 40).view(2, 20).bfloat16())


def saved(thing, weights_only=True):
    torch.save(thing, file := io.BytesIO())
    assert b"_deepwheel" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: saved(layer, weights_only=False)])
def test_a_copy_is_equal_and_apart(place, make, clone):
    layer = make()
    expected, other = output(layer), clone(layer)
    assert vars(other.weight).keys() == vars(layer.weight).keys()
    assert "data" not in vars(layer.weight)
    layer.weight.data.zero_()
    assert type(other.weight) is QuantizedParameter
    assert torch.equal(output(other), expected)


def test_moves_and_casts_leave_the_bytes(place, make):
    layer, device = make(), torch.empty(0).device
    before, exact = layer.weight.data.clone(), weight_of(layer.weight)
    layer.to("cpu").float().cpu().to(device, torch.float16).bfloat16()
    assert torch.equal(layer.weight, before)
    assert torch.equal(layer.weight.to(torch.float32).dequantized(), exact.float())
    assert torch.equal(layer.weight.dequantized(), exact.float().bfloat16())
    assert torch.equal(copy.copy(layer.weight).dequantized(), layer.weight.dequantized())
    assert layer.weight.to(device, copy=True).data_ptr() != layer.weight.data_ptr()


@pytest.mark.parametrize("how", ["copy", "assign", "built on meta", "moved to meta"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
def test_loading_bytes_or_floats(place, make, how, dtype):
    source, device = make(), torch.empty(0).device
    state = saved(source.state_dict())
    if dtype != torch.uint8:
        state["weight"] = torch.randn(30, 20, dtype=dtype)
        source.weight = QuantizedParameter(state["weight"].clone(), quantization_config=CONFIG)
    with torch.device("meta" if how == "built on meta" else device):
        layer = make()
    if "meta" in how:
        layer.to("meta").to_empty(device=device)
    weight = layer.weight
    layer.load_state_dict(state, assign=how == "assign")
    assert state["weight"].dtype == dtype
    assert (layer.weight is weight) == (how == "copy")
    if how != "assign":
        state["weight"].zero_()
    assert torch.equal(layer.weight, source.weight)
    assert layer.weight.dequantized().shape == (30, 20)
    assert torch.equal(output(layer), output(source))


@pytest.mark.parametrize("has_zero", [True, False])
def test_weights_from_a_release_with_the_other_codes_keep_their_values(make, has_zero, monkeypatch):
    config = QuantizationConfig(q_bits=4, group_size=64)
    monkeypatch.setattr(codec, "minifloats_have_zero", has_zero)
    source = make(config)
    monkeypatch.setattr(codec, "minifloats_have_zero", not has_zero)
    first, second = make(config), make(config)
    first.load_state_dict(saved(source.state_dict()))
    second.load_state_dict(saved(first.state_dict()))
    assert second.weight.quantizer.has_zero == has_zero
    assert torch.equal(output(second), output(source))


def test_the_stored_form():
    """Written out by hand. It must load in every later release."""
    state = torch.nn.Module().state_dict()
    state["weight"] = torch.tensor([[0x10, 0x32, 0x7F, 0x08, 0, 0, 0, 0x40]], dtype=torch.uint8)
    note = {"exponent_bits": 2, "mantissa_bits": 1, "has_zero": True, "group_size": 8}
    state._metadata[""]["deepwheel_weight"] = {"shape": [2, 3], **note}
    layer = OptimizedLinear(3, 2, quantization_config=QuantizationConfig(q_bits=4, group_size=8))
    layer.load_state_dict(state)
    assert layer.weight.dequantized().tolist() == [[0, 1, 2], [3, -12, 12]]
    assert layer.state_dict()._metadata == state._metadata


def with_negative_scale(state):
    state["weight"][3, -1] |= 0x80
    return state


@pytest.mark.parametrize(
    ("state_of", "message"),
    [
        (lambda make: make(QuantizationConfig(8, 2, 64)).state_dict(), "exponent_bits 5"),
        (lambda make: make(shape=(30, 20)).state_dict(), r"shape \[20, 30\]"),
        (lambda make: {"weight": make(QuantizationConfig(4, 1, 64)).weight}, "other settings"),
        (lambda make: with_negative_scale(make().state_dict()), "damaged"),
        (lambda make: {"weight": make().weight.data[:-1]}, r"needs \(10, 68\)"),
        (lambda make: {"weight": torch.ones(20, 30)}, r"needs \(30, 20\)"),
        (lambda make: {"weight": torch.ones(30, 20).char()}, "int8"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused(make, state_of, message):
    layer = make()
    before = layer.weight.data.clone()
    with pytest.raises(RuntimeError, match=f"Cannot load weight.*{message}"):
        layer.load_state_dict(state_of(make), strict=False)
    assert torch.equal(layer.weight, before)


def test_loading_turns_off_only_layers_that_have_no_adapters_yet():
    def layers(**settings):
        lora = LoRAConfig(lora_r=2, target_mods=["query"], **settings)
        made = {name: OptimizedLinear(20, 30, True, lora, CONFIG, "cpu") for name in names}
        return torch.nn.ModuleDict(made)

    names = ("query", "head")
    plain = torch.nn.ModuleDict({name: torch.nn.Linear(20, 30).bfloat16() for name in names})
    waiting, ready = layers(delay_lora_init=True), layers()
    waiting.load_state_dict(plain.state_dict())
    with pytest.raises(AssertionError, match="init_lora"):
        output(waiting.query)
    init_lora(waiting)
    assert torch.equal(output(waiting.head), output(plain.head))
    assert (waiting.query.weight.dtype, waiting.head.disabled) == (torch.uint8, True)
    waiting.load_state_dict(waiting.state_dict())
    ready.load_state_dict(plain.state_dict(), strict=False)
    assert not ready.head.disabled


def test_an_applications_own_quantizer():
    class Sixteenths(Quantizer):
        def quantize(self, input, **settings):
            return (input * 16 + 128).round().byte()

        def dequantize(self, input_q, **settings):
            return ((input_q - 128.0) / 16).bfloat16()

    layer = OptimizedLinear(20, 30, quantization_config=CONFIG)
    weight = torch.randint(-40, 40, (30, 20)) / 16
    layer.weight = QuantizedParameter(weight.clone(), quantizer=Sixteenths())
    layer.load_state_dict(layer.to("cpu").state_dict())
    assert_near(output(layer), output(lambda x: x.double() @ weight.double().t()))
