"""A packed weight's format travels through safetensors, or the weight is refused."""

import itertools

import pytest
import torch
from _deepwheel.quantized import codec
from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig
from safetensors.torch import load, save

from .reference import FORMATS, bits_of

pytestmark = pytest.mark.by_release


def layer_of(name, group_size=512, shape=(128, 64), lora=None):
    config = QuantizationConfig(bits_of(name), FORMATS[name][1], group_size)
    return OptimizedLinear(*shape, False, lora, config, torch.empty(0).device, torch.float32)


def through_safetensors(layer, without_record=False):
    state = load(save(layer.state_dict()))
    return {key: each for key, each in state.items() if key == "weight" or not without_record}


@pytest.mark.parametrize("lora", [None, LoRAConfig(lora_r=2)])
@pytest.mark.parametrize("group_size", [64, 512])
def test_every_pair_of_formats(place, lora, group_size):
    for pair in itertools.product(FORMATS, repeat=2):
        source, layer = (layer_of(each, group_size, lora=lora) for each in pair)
        if pair[0] == pair[1]:
            layer.load_state_dict(through_safetensors(source))
            assert torch.equal(layer.weight.dequantized(), source.weight.dequantized())
        else:
            with pytest.raises(RuntimeError, match="Cannot load weight"):
                layer.load_state_dict(through_safetensors(source))


def test_the_shape_travels():
    with pytest.raises(RuntimeError, match=r"saved with shape \[64, 128\]"):
        layer_of("e2m1", shape=(64, 128)).load_state_dict(through_safetensors(layer_of("e2m1")))


@pytest.mark.parametrize("has_zero", [True, False])
def test_the_lowest_exponent_keeps_its_meaning(has_zero, monkeypatch):
    monkeypatch.setattr(codec, "minifloats_have_zero", has_zero)
    source = layer_of("e2m1")
    monkeypatch.setattr(codec, "minifloats_have_zero", not has_zero)
    (layer := layer_of("e2m1")).load_state_dict(through_safetensors(source))
    assert torch.equal(layer.weight.dequantized(), source.weight.dequantized())


def test_default_fp8_has_only_stocks_keys():
    assert [*layer_of("e4m3").state_dict()] == ["weight"]


def test_the_stored_form(monkeypatch):
    monkeypatch.setattr(codec, "minifloats_have_zero", True)
    assert layer_of("e3m2").state_dict()["weight_format"].tolist() == [3, 2, 1, 512, 0, 1, 64, 128]


@pytest.mark.parametrize("name", FORMATS)
def test_older_files_have_no_record_and_load(name):
    source, layer = layer_of(name), layer_of(name)
    layer.load_state_dict(through_safetensors(source, without_record=True))
    assert torch.equal(layer.weight, source.weight)


@pytest.mark.parametrize("seed", range(12))
def test_the_codes_tell_e5m2_from_e4m3_whatever_the_weights(seed):
    torch.manual_seed(seed)
    shape = (64, 128)
    values = [torch.rand(shape) - 0.5, torch.randn(shape), torch.empty(shape).cauchy_()][seed % 3]
    values = (values * 10.0 ** (seed - 8)).to([torch.float32, torch.bfloat16][seed % 2])
    default, other, layer = layer_of("e4m3"), layer_of("e5m2"), layer_of("e5m2")
    for each in (default, other):
        each.load_state_dict({"weight": values})
    layer.load_state_dict(through_safetensors(other, without_record=True))
    assert torch.equal(layer.weight, other.weight)
    with pytest.raises(RuntimeError, match="no record of its format"):
        layer.load_state_dict(through_safetensors(default))


def test_older_e5m2_whose_codes_tell_nothing_loads_with_the_layers_record():
    source, layer = layer_of("e5m2"), layer_of("e5m2")
    source.load_state_dict({"weight": torch.ones(64, 128)})
    state = through_safetensors(source, without_record=True)
    with pytest.raises(RuntimeError, match="add the weight_format entry"):
        layer.load_state_dict(state)
    layer.load_state_dict({**layer.state_dict(), **state})
    assert torch.equal(layer.weight, source.weight)


def test_a_cast_record_is_refused():
    state = through_safetensors(layer := layer_of("e2m1"))
    with pytest.raises(RuntimeError, match="weight_format is damaged"):
        layer.load_state_dict({**state, "weight_format": state["weight_format"].half()})
