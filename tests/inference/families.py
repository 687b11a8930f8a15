"""Tiny random models of every family, with their options turned on."""

from typing import NamedTuple

import torch
import transformers

from .models import RELEASE, VOCABULARY, drawn_on_cpu, randomized

LAYERS = 2
_SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": LAYERS}
_GATED = {**_SIZES, "intermediate_size": 44, "num_key_value_heads": 2, "rms_norm_eps": 0.01}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_GATED, **_MIXED, "head_dim": 12, "query_pre_attn_scalar": 20, "attention_bias": True}
_OPT = {**_SIZES, "ffn_dim": 44}
_NEOX = {**_SIZES, "intermediate_size": 44, "rotary_pct": 0.5}
_WHISPER = {"d_model": 32, "encoder_layers": LAYERS, "decoder_layers": LAYERS, "num_mel_bins": 4}
_WHISPER.update(encoder_attention_heads=4, decoder_attention_heads=4, max_source_positions=6)
_WHISPER.update(encoder_ffn_dim=8, decoder_ffn_dim=44, decoder_start_token_id=1, init_std=0.2)


class Variant(NamedTuple):
    family: str
    model: str
    settings: dict
    since: tuple = (4, 31)  # the first transformers on which it runs native code


VARIANTS = {
    "gpt2": Variant(
        "GPT-2", "GPT2LMHeadModel", {**_SIZES, "scale_attn_by_inverse_layer_idx": True}
    ),
    "llama": Variant(
        "Llama",
        "LlamaForCausalLM",
        {**_GATED, "attention_bias": True, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ),
    "mistral": Variant("Mistral", "MistralForCausalLM", {**_GATED, "sliding_window": 5}, (4, 34)),
    "qwen2": Variant(
        "Qwen2",
        "Qwen2ForCausalLM",
        {**_GATED, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        (4, 37),
    ),
    "qwen3": Variant("Qwen3", "Qwen3ForCausalLM", {**_GATED, "head_dim": 12}, (4, 51)),
    "gemma": Variant(
        "Gemma", "GemmaForCausalLM", {**_GATED, "head_dim": 12, "num_key_value_heads": 1}, (4, 38)
    ),
    "gemma2": Variant(
        "Gemma 2", "Gemma2ForCausalLM", {**_GEMMA, "attn_logit_softcapping": 0.5}, (4, 53)
    ),
    "gemma3": Variant("Gemma 3", "Gemma3ForCausalLM", _GEMMA, (4, 53)),
    "phi3": Variant(
        "Phi-3",
        "Phi3ForCausalLM",
        {**_GATED, "partial_rotary_factor": 0.5, "sliding_window": 5},
        (4, 41),
    ),
    "opt": Variant("OPT", "OPTForCausalLM", {**_OPT, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "opt-350m": Variant(
        "OPT",
        "OPTForCausalLM",
        {**_OPT, "word_embed_proj_dim": 24, "do_layer_norm_before": False, "init_std": 0.2},
    ),
    "gpt-neo": Variant(
        "GPT-Neo",
        "GPTNeoForCausalLM",
        {"hidden_size": 32, "num_heads": 4, "num_layers": LAYERS, "window_size": 4}
        | {"attention_types": [[["global", "local"], 1]]},
    ),
    "gpt-neox": Variant("GPT-NeoX", "GPTNeoXForCausalLM", _NEOX, (4, 49)),
    "gpt-neox-serial": Variant(
        "GPT-NeoX", "GPTNeoXForCausalLM", {**_NEOX, "use_parallel_residual": False}, (4, 49)
    ),
    "gpt-j": Variant("GPT-J", "GPTJForCausalLM", {**_SIZES, "rotary_dim": 4}),
    "bloom": Variant("BLOOM", "BloomForCausalLM", _SIZES, (4, 44)),
    "bloom-normed": Variant(
        "BLOOM",
        "BloomForCausalLM",
        {**_SIZES, "apply_residual_connection_post_layernorm": True},
        (4, 44),
    ),
    "whisper": Variant("Whisper", "WhisperForConditionalGeneration", _WHISPER, (4, 43)),
    "bert": Variant("BERT", "BertForMaskedLM", {**_SIZES, "intermediate_size": 44}),
}


@drawn_on_cpu
def _made(kind, config):
    return randomized(kind(config))


def is_native(name):
    """Whether the model runs native code on this transformers."""
    scales_twice = name.startswith("opt") and transformers.__version__ == "4.52.1"
    return VARIANTS[name].since <= RELEASE and not scales_twice


def attentions_of(name):
    """Returns the attentions that this transformers has for the model, if it has the model."""
    if (kind := getattr(transformers, VARIANTS[name].model, None)) is None:
        return ()
    if name in ("gemma2", "gemma3") and RELEASE < (4, 53):  # They work only with a static cache.
        return ()
    has_sdpa = getattr(kind, "_supports_sdpa", False) and (name != "gemma2" or RELEASE < (5, 0))
    return ("eager", "sdpa") if has_sdpa else ("eager",)


def model_of(name, attention="eager"):
    variant = VARIANTS[name]
    kind = getattr(transformers, variant.model)
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "max_position_embeddings": 128}
    settings.update(pad_token_id=0, bos_token_id=None, eos_token_id=None, **variant.settings)
    if name == "whisper":
        settings.update(bos_token_id=1, eos_token_id=2, begin_suppress_tokens=None)
    config = kind.config_class(**settings, attn_implementation=attention)
    model = _made(kind, config)
    if name.startswith("gemma"):
        model.generation_config.cache_implementation = None
    return model


@drawn_on_cpu
def _sound(batch):
    return torch.randn(batch, 4, 12, generator=torch.Generator().manual_seed(0))


def logits_in_steps(model, sequence, lengths):
    """Feeds the sequence in pieces of those lengths. Token 0 is padding, and its logits are 0."""
    mask, pieces, cache, end = (sequence != 0).long(), [], None, 0
    kind = model.config.model_type
    if kind == "bert":
        return model(sequence, attention_mask=mask).logits * mask[..., None]
    if kind.startswith("gemma") and (4, 53) <= RELEASE < (5, 0):  # Its default is a static cache.
        cache = transformers.DynamicCache()
    for new in sequence.split(lengths, 1):
        end += new.shape[1]
        inputs = {"input_ids": new, "attention_mask": mask[:, :end]}
        if kind == "whisper":
            inputs = {f"decoder_{name}": value for name, value in inputs.items()}
            inputs["input_features"] = _sound(len(new)).to(model.dtype)
        result = model(**inputs, past_key_values=cache, use_cache=True)
        cache = result["cache" if "cache" in result else "past_key_values"]
        pieces.append(result.logits)
    return torch.cat(pieces, 1) * mask[..., None]


def generated(model, prompt, **options):
    options = {"max_new_tokens": 6, "do_sample": False, **options}
    if model.config.model_type == "whisper":
        return transformers.GenerationMixin.generate(model, _sound(len(prompt)), **options)
    return model.generate(prompt, attention_mask=(prompt != 0).long(), **options)
