"""Tiny random models, plain and injected, on any release of transformers."""

import copy
import functools
from contextlib import contextmanager
from unittest import mock

import deepspeed
import pytest
import torch
import transformers
from _deepwheel.native import arguments
from packaging.version import Version

VOCABULARY = 97
RELEASE = Version(transformers.__version__).release[:2]

_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": 0}
_COMMON.update(bos_token_id=None, eos_token_id=None)


def from_release(*release):
    """Returns a mark that skips the test if transformers is older than this release."""
    return pytest.mark.skipif(release > RELEASE, reason="transformers is too old")


def randomized(model):
    for weight in model.parameters():
        if weight.dim() == 1:  # Biases of 0 and gains of 1 would hide mistakes.
            weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def drawn_on_cpu(make):
    """Decorates a maker of random values, so that every device gets the same ones."""

    @functools.wraps(make)
    def on_default_device(*arguments, **settings):
        device = torch.empty(0).device
        with torch.device("cpu"):
            return make(*arguments, **settings).to(device)

    return on_default_device


@drawn_on_cpu
def plain_model(family, attention=None, layers=2, width=48, positions=128, **settings):
    settings = {**_COMMON, **settings}
    if attention:
        settings["attn_implementation"] = attention
    if family == "gpt2":
        sizes = {"n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": positions}
        return randomized(
            transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **settings))
        )
    sizes = {"hidden_size": width, "intermediate_size": 70, "num_hidden_layers": layers}
    sizes.update(num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=positions)
    return randomized(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **settings)))


def inject(model, dtype=torch.float32, **options):
    """Returns an inference engine for a copy of the model, on the model's own device."""
    engine = deepspeed.init_inference(
        copy.deepcopy(model), dtype=dtype, replace_with_kernel_inject=True, **options
    )
    return engine.to(next(model.parameters()).device)


def both(family, *arguments, **settings):
    """Returns a plain model, and an injected copy of it."""
    plain = plain_model(family, *arguments, **settings)
    return plain, inject(plain).module


def layers_of(model):
    return model.transformer.h if hasattr(model, "transformer") else model.model.layers


@drawn_on_cpu
def tokens(batch, length):
    return torch.randint(1, VOCABULARY, (batch, length))


def generate(model, prompt, count=8, **options):
    torch.manual_seed(1)
    options = {"attention_mask": (prompt != 0).long(), "do_sample": False, **options}
    return model.generate(prompt, max_new_tokens=count, **options)


def step(model, new, cache=None, **options):
    """Runs the model on new tokens. Returns the logits and the KV cache."""
    result = model(new, past_key_values=cache, use_cache=True, **options)
    return result.logits, cache_in(result)


def cache_in(result):
    return result["cache" if "cache" in result else "past_key_values"]


def pairs_in(cache):
    """Returns each layer's (keys, values) from a KV cache of any transformers release."""
    if hasattr(cache, "layers"):
        return [(layer.keys, layer.values) for layer in cache.layers]
    return list(zip(cache.key_cache, cache.value_cache) if hasattr(cache, "key_cache") else cache)


def with_pairs(cache, pairs):
    """Returns another KV cache of the same class, which holds these tensors, not copies."""
    if isinstance(cache, tuple):
        return tuple(pairs)
    other = copy.copy(cache)
    if hasattr(cache, "layers"):
        other.layers = [copy.copy(layer) for layer in cache.layers]
        for layer, pair in zip(other.layers, pairs):
            layer.keys, layer.values = pair
    else:
        other.key_cache, other.value_cache = map(list, zip(*pairs))
    return other


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


@contextmanager
def native_calls():
    """Yields a list that collects the names of the library functions called in the block."""
    names, call = [], arguments.call
    with mock.patch.object(
        arguments, "call", lambda name, *rest: names.append(name) or call(name, *rest)
    ):
        yield names
