"""Tiny random models of many architectures, and a plain reference for their LoRA forms."""

import copy
from typing import NamedTuple

import pytest
import torch
import transformers
from deepspeed.linear import Init, LoRAConfig, QuantizationConfig

from ..inference.models import RELEASE, drawn_on_cpu, randomized
from .reference import decoded

RANK, ALPHA = 2, 6
QUANTIZATION = QuantizationConfig(group_size=64)  # Some of the experts start inside a group.
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
_SIZES.update(pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.2)
_GATED = {**_SIZES, "intermediate_size": 22, "num_key_value_heads": 1}
_MIXTURE = {**_GATED, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
_MIXTURE.update(intermediate_size=28)
_T5 = {"d_model": 16, "d_ff": 22, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 40}
_T5.update(decoder_start_token_id=0, dropout_rate=0.0)
_WHISPER = {**_SIZES, "num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 1}
_WHISPER.update(
    encoder_layers=2,
    decoder_layers=1,
    decoder_attention_heads=2,
    init_std=0.2,
    suppress_tokens=None,
)
_WHISPER.update(encoder_ffn_dim=22, decoder_ffn_dim=22, begin_suppress_tokens=None)
_WAVLM = {
    **_SIZES,
    "intermediate_size": 22,
    "conv_dim": [8],
    "conv_stride": [4],
    "conv_kernel": [4],
}
_WAVLM.update(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2, mask_time_prob=0.0)


class Architecture(NamedTuple):
    model: str
    settings: dict
    layers: int  # how many get an adapter
    targets: object = None
    since: tuple = (4, 31)


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", {**_GATED, "tie_word_embeddings": True}, 14),
    "tied-head": Architecture(
        "LlamaForCausalLM", {**_GATED, "tie_word_embeddings": True}, 3, ["q_proj", "lm_head"]
    ),
    "gpt2": Architecture("GPT2LMHeadModel", _SIZES, 8),
    "falcon": Architecture("FalconForCausalLM", _SIZES, 8),
    "t5": Architecture("T5ForConditionalGeneration", _T5, 16),
    "flan-t5": Architecture(
        "T5ForConditionalGeneration", {**_T5, "feed_forward_proj": "gated-gelu"}, 2, ["wo"]
    ),
    "whisper": Architecture("WhisperForConditionalGeneration", _WHISPER, 22, "all-linear"),
    "bert": Architecture("BertForSequenceClassification", {**_SIZES, "intermediate_size": 22}, 13),
    "wavlm": Architecture("WavLMForCTC", _WAVLM, 8, ["q_proj", "k_proj", "v_proj", "out_proj"]),
    "mamba": Architecture("MambaForCausalLM", {**_SIZES, "state_size": 4}, 8),
    "qwen3-moe": Architecture(
        "Qwen3MoeForCausalLM", {**_MIXTURE, "moe_intermediate_size": 12}, 12, since=(5, 0)
    ),
    "mixtral": Architecture("MixtralForCausalLM", _MIXTURE, 2, ["gate_proj"], (5, 0)),
    "gpt-oss": Architecture("GptOssForCausalLM", _MIXTURE, 12, since=(5, 0)),
    "llama4": Architecture(
        "Llama4ForCausalLM", {**_MIXTURE, "intermediate_size_mlp": 22}, 18, since=(5, 0)
    ),
}


def cases(*names):
    lacking = [pytest.mark.needs_hardware("the simulation has no depthwise convolution")]
    return [
        pytest.param(
            name,
            marks=[
                pytest.mark.skipif(each.since > RELEASE, reason="transformers is too old"),
                *lacking * (name == "mamba"),
            ],
        )
        for name, each in ARCHITECTURES.items()
        if name in names or not names
    ]


def with_eager_experts(model):
    """Chooses the plain loop over experts, which shares no code with our layers' route."""
    model.config._experts_implementation = "eager"
    return model


@drawn_on_cpu
def plain_model(name):
    kind = getattr(transformers, ARCHITECTURES[name].model)
    return with_eager_experts(randomized(kind(kind.config_class(**ARCHITECTURES[name].settings))))


def lora_for(name, **settings):
    targets = {"target_mods": ARCHITECTURES[name].targets} if ARCHITECTURES[name].targets else {}
    return LoRAConfig(**{"lora_r": RANK, "lora_alpha": ALPHA, **targets, **settings})


def opened(kind, folder, lora=None, quantization=None, **options):
    """Loads a model on the CPU, as users do, and moves it to the default device."""
    device = torch.empty(0).device
    with torch.device("cpu"), Init(lora, quantization):
        return with_eager_experts(kind.from_pretrained(folder, **options)).to(device)


def adapted(model):
    return {name: each for name, each in model.named_modules() if hasattr(each, "lora_weight_2")}


@torch.no_grad()
def tuned(model):
    for layer in adapted(model).values():
        up = layer.lora_weight_2.weight
        up.copy_(0.03 * torch.randn(up.shape, device="cpu"))
    return model


def inputs(model):
    tokens = (torch.arange(14).view(2, 7) * 5 + 3) % 37
    if model.main_input_name == "input_features":
        return {"input_features": torch.arange(96.0).view(2, 4, 12).sin(), "labels": tokens}
    if model.main_input_name == "input_values":
        return {"input_values": torch.arange(96.0).view(2, 48).sin()}
    return {"input_ids": tokens, **({"labels": tokens} if model.config.is_encoder_decoder else {})}


def logits(model):
    return model(**inputs(model)).logits


def key_of(plain, name):
    return name if name in dict(plain.named_parameters()) else f"{name}.weight"


def weights_of(model, plain, format="e4m3"):
    """Returns each adapted weight in float64, as a function of the layer's own adapter."""
    weights = {}
    for name, layer in adapted(model).items():
        key, base = key_of(plain, name), layer.weight
        owner = plain.get_submodule(key.rpartition(".")[0])
        shape = plain.get_parameter(key).shape
        if base.dtype == torch.uint8:
            base = decoded(base.data, format, base.quantizer.has_zero).flatten()[: shape.numel()]
        update = layer.lora_weight_2.weight.double() @ layer.lora_weight_1.weight.double()
        is_transposed = hasattr(owner, "nf") or getattr(owner, "is_transposed", False)
        weights[key] = base.view(shape) + ALPHA / RANK * (update.mT if is_transposed else update)
    return weights


def reference_logits(model, plain, format="e4m3"):
    """Runs the plain model on those weights, so that gradients reach the adapters."""
    plain = copy.deepcopy(plain).requires_grad_(False)
    for key, weight in weights_of(model, plain, format).items():
        owner, _, name = key.rpartition(".")
        delattr(plain.get_submodule(owner), name)
        setattr(plain.get_submodule(owner), name, weight.float())
    return logits(plain)


def assert_same(actual, expected):
    assert (actual - expected).abs().max() <= 2e-5 * expected.abs().max()
