import pytest
import torch
import transformers
from deepspeed.linear import Init, LoRAConfig, QuantizationConfig, init_lora
from deepspeed.linear.optimized_linear import LoRAOptimizedLinear
from deepspeed.linear.quantization import QuantizedLinear
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from .reference import weight_of

pytestmark = pytest.mark.by_release
LORA, QUANTIZATION = LoRAConfig(lora_r=2), QuantizationConfig()
TOKENS = torch.arange(9)[None]
SHAPE = {"hidden_size": 24, "intermediate_size": 36, "num_hidden_layers": 2, "vocab_size": 50}


def llama_config():
    extras = {"attention_bias": True, "tie_word_embeddings": True, "initializer_range": 0.2}
    return LlamaConfig(**SHAPE, num_attention_heads=2, **extras)


@pytest.fixture
def plain(tmp_path):
    model = LlamaForCausalLM(llama_config()).eval().requires_grad_(False)
    model.model.layers[0].self_attn.q_proj.bias.normal_()
    model.save_pretrained(tmp_path)
    return model


@pytest.mark.parametrize(
    ("lora", "quantization"), [(LORA, QUANTIZATION), (LORA, None), (None, QUANTIZATION)]
)
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, LlamaForCausalLM])
def test_a_saved_model(plain, tmp_path, loader, lora, quantization):
    with Init(lora, quantization):
        model, report = loader.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    assert not LORA.delay_lora_init
    assert model.lm_head.weight is model.model.embed_tokens.weight

    for name, linear in plain.named_modules():
        if name.endswith("_proj"):
            layer = model.get_submodule(name)
            assert type(layer) is (LoRAOptimizedLinear if lora else QuantizedLinear)
            if quantization:
                held = weight_of(layer.weight)
                assert (held - linear.weight).norm() < 0.04 * linear.weight.norm()
                linear.weight.copy_(held)
    torch.testing.assert_close(model(TOKENS).logits, plain(TOKENS).logits, rtol=0, atol=1e-4)
    if lora:
        trainable = [name for name, each in model.named_parameters() if each.requires_grad]
        assert len(trainable) == 2 * 7 * 2
        assert all("_proj.lora_" in name for name in trainable)


@pytest.mark.skipif(transformers.__version__ < "5", reason="release 4 loads all the floats first")
@pytest.mark.by_system
def test_weights_are_quantized_as_they_load(plain, tmp_path, monkeypatch):
    tie, seen = LlamaForCausalLM.tie_weights, []

    def watching(model, *args, **kwargs):
        seen.append(model.model.layers[1].mlp.up_proj.weight.dtype)
        return tie(model, *args, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "tie_weights", watching)
    with Init(LORA, QUANTIZATION):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert seen[-1] == torch.uint8


def test_a_model_from_its_config_learns_with_checkpointed_activations():
    with Init(LORA, QUANTIZATION):
        model = AutoModelForCausalLM.from_config(llama_config())
    assert weight_of(model.model.layers[0].mlp.up_proj.weight).std().item() == pytest.approx(
        0.2, rel=0.1
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, losses = torch.optim.AdamW(model.train().parameters(), 1e-2), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.5


def test_any_module():
    with Init(LORA, QUANTIZATION):
        from torch.nn import Linear

        class Own(nn.Linear):
            pass

        model = nn.Sequential(nn.Linear(8, 4), nn.Linear(in_features=4, out_features=8, bias=False))
        own = Own(2, 2)
        assert isinstance(own, nn.Linear)
        assert isinstance(nn.modules.Linear(2, 2), nn.Linear)
        assert not isinstance(nn.modules.Linear(2, 2), Own)
    init_lora(model)
    assert (model[0].bias.shape, model[1].bias) == ((4,), False)
    assert model(torch.ones(8).bfloat16()).shape == (8,)
    assert type(Linear(2, 2)) is nn.Linear


def test_a_failure_is_named_and_leaves_no_patch(plain, tmp_path):
    linear, lora = nn.Linear, LoRAConfig(target_mods=["c_attn"])
    with pytest.raises(ValueError, match=r"no nn.Linear that target_mods \['c_attn'\]"), Init(lora):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert nn.Linear is linear
    assert (
        type(AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].mlp.up_proj) is linear
    )
