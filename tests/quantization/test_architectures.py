"""Init on many architectures: training, saving and merging, beside the plain model."""

import copy
import pickle
import re
import sys

import pytest
import torch
import transformers
from deepspeed.linear import Init, merge_lora
from safetensors.torch import load_file

from ..support.processes import run
from . import architectures
from .architectures import (
    ARCHITECTURES,
    QUANTIZATION,
    adapted,
    assert_same,
    cases,
    logits,
    lora_for,
    opened,
    plain_model,
    reference_logits,
    tuned,
)

pytestmark = pytest.mark.by_release


@pytest.fixture
def pair(name, tmp_path):
    """A plain model, and the same with a quantized base and adapters that are not zero."""
    (plain := plain_model(name)).save_pretrained(tmp_path / "base")
    return plain, tuned(opened(type(plain), tmp_path / "base", lora_for(name), QUANTIZATION))


def gradients(model, output):
    trained = [each for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    output.sin().sum().backward()
    return torch.cat([each.grad.flatten() for each in trained])


@pytest.mark.parametrize("name", cases())
def test_values_and_gradients_are_those_of_the_plain_model(place, pair, name):
    plain, model = pair
    assert len(adapted(model)) == ARCHITECTURES[name].layers
    for key, weight in architectures.weights_of(model, plain).items():
        assert 0.02 < (weight - plain.get_parameter(key)).norm() / weight.norm() < 0.9
    assert all(layer.weight.dtype == torch.uint8 for layer in adapted(model).values())
    ours, expected = logits(model), reference_logits(model, plain)
    assert_same(ours, expected)
    assert_same(gradients(model, ours), gradients(model, expected))


@pytest.mark.by_system
@pytest.mark.parametrize("name", cases())
@torch.no_grad()
def test_saving_and_merging_keep_the_training(place, pair, name, tmp_path):
    (plain, model), folder = pair, tmp_path / "tuned é"
    expected = reference_logits(model, plain)
    model.save_pretrained(folder)
    assert_same(logits(opened(type(plain), folder)), expected)
    files = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "base"))
    assert set.__xor__(*map(set, files)) == ({"lm_head.weight"} if name == "tied-head" else set())

    again = opened(type(plain), folder, lora_for(name), QUANTIZATION)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)

    assert merge_lora(model) is model
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert_same(logits(model), expected)
    if name != "wavlm":  # torch cannot pickle its weight norm.
        assert not re.search(b"_deepwheel|deepspeed", pickle.dumps(model))


@pytest.mark.parametrize("name", cases())
@torch.no_grad()
def test_a_model_with_no_adapters(place, name, tmp_path):
    (plain := plain_model(name)).save_pretrained(tmp_path)
    model = opened(type(plain), tmp_path, quantization=QUANTIZATION)
    matrices = (each for key, each in model.named_parameters() if each.dim() == 3 and "proj" in key)
    assert not [*matrices]
    ours, exact = logits(copy.deepcopy(model)), logits(plain)
    assert 0 < (ours - exact).norm() < 0.3 * exact.norm()
    model.load_state_dict(plain.state_dict())
    model.save_pretrained(tmp_path)
    assert_same(logits(opened(type(plain), tmp_path)), ours)
    assert torch.equal(logits(opened(type(plain), tmp_path, quantization=QUANTIZATION)), ours)


@pytest.mark.parametrize("name", cases("gpt2", "t5", "gpt-oss", "llama4", "wavlm"))
def test_a_float_base(name, tmp_path):
    (plain := plain_model(name)).save_pretrained(tmp_path)
    model = tuned(opened(type(plain), tmp_path, lora_for(name)))
    ours, expected = logits(model), reference_logits(model, plain)
    assert_same(ours, expected)
    assert_same(gradients(model, ours), gradients(model, expected))


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize("name", cases("llama", "t5", "whisper", "qwen3-moe", "llama4"))
def test_gradient_checkpointing(place, pair, use_reentrant):
    _, model = pair
    model.config.use_cache = False
    expected, calls = gradients(model, logits(model.train())), []
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    next(iter(adapted(model).values())).register_forward_hook(lambda *_: calls.append(1))
    assert_same(gradients(model, logits(model)), expected)
    assert len(calls) == 2


@pytest.mark.parametrize("name", cases("t5", "qwen3-moe"))
@pytest.mark.parametrize("has_adapters", [True, False])
@torch.no_grad()
def test_a_cast_model_merges_to_its_new_type(name, has_adapters, tmp_path):
    (plain := plain_model(name)).save_pretrained(tmp_path)
    lora = lora_for(name) if has_adapters else None
    model = opened(type(plain), tmp_path, lora, QUANTIZATION).bfloat16()
    assert logits(model).dtype == torch.bfloat16
    assert {each.dtype for each in merge_lora(model).parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("name", cases("llama4"))
def test_a_pickle_opens_before_deepspeed_is_imported(pair, tmp_path):
    torch.save(layer := pair[1].model.layers[0].feed_forward.experts.down_proj, tmp_path / "layer")
    script = (
        "import sys, torch; layer = torch.load(sys.argv[1], weights_only=False)\n"
        "print(layer(torch.ones(4, 16), [1] * 4).sum().item())"
    )
    printed = run(sys.executable, "-c", script, tmp_path / "layer").stdout.split()[-1]
    assert float(printed) == pytest.approx(layer(torch.ones(4, 16), [1] * 4).sum().item())


@pytest.mark.parametrize(("owner", "stay_on"), [("LlamaRMSNorm", True), ("LlamaMLP", False)])
def test_hub_kernels_never_replace_a_converted_layer(owner, stay_on, tmp_path, monkeypatch):
    (plain := plain_model("llama")).save_pretrained(tmp_path)
    kind = getattr(sys.modules[type(plain).__module__], owner)
    monkeypatch.setattr(kind, "kernel_layer_name", owner, raising=False)
    # A plain attribute, in place of the property that would download them.
    monkeypatch.setattr(type(plain), "use_kernels", True, raising=False)
    monkeypatch.setattr(type(plain), "set_use_kernels", lambda *_, **__: None, raising=False)
    assert opened(type(plain), tmp_path, lora_for("llama")).use_kernels == stay_on


def trained_names(model):
    named = model.named_parameters()
    return {name for name, each in named if each.requires_grad and "lora_" not in name}


@pytest.mark.parametrize("has_adapters", [True, False])
def test_a_new_head_stays_plain_and_trainable(has_adapters, tmp_path):
    plain_model("llama").save_pretrained(tmp_path)
    kind = transformers.AutoModelForSequenceClassification
    lora = lora_for("llama") if has_adapters else None
    model = tuned(opened(kind, tmp_path, lora, QUANTIZATION, num_labels=3))
    model.save_pretrained(tmp_path / "tuned")
    again = opened(kind, tmp_path / "tuned", lora, QUANTIZATION)
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    resized = opened(kind, tmp_path / "tuned", lora, QUANTIZATION, **options)
    for each in (model, again, resized):
        assert (type(each.score), each.score.weight.requires_grad) == (torch.nn.Linear, True)
        assert not has_adapters or trained_names(each) == {"score.weight"}
    assert torch.equal(logits(again), logits(model))


def test_a_head_from_a_config_is_trainable():
    config = plain_model("bert").config
    with Init(lora_for("bert"), QUANTIZATION):
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    assert trained_names(model) == {"classifier.weight", "classifier.bias"}


def test_a_target_that_names_no_layer_is_reported(tmp_path):
    (plain := plain_model("gpt2")).save_pretrained(tmp_path)
    lora = lora_for("gpt2", target_mods=["c_attn", "c_prj"])
    with pytest.warns(UserWarning, match="'c_prj', but the layers are: c_attn, c_fc, c_proj"):
        opened(type(plain), tmp_path, lora)
