"""Real models give the plain model's greedy tokens."""

import sys

import pytest
import torch
from transformers import (
    AutoFeatureExtractor,
    AutoModelForCausalLM,
    AutoTokenizer,
    WhisperForConditionalGeneration,
)

from ..inference.models import inject, native_calls
from ..support.machine import require_model
from ..support.processes import run

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
TEXTS = ["Why is the sky blue? Because", "Three things to see in Lisbon, and why:\n1."]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_a_pretrained_model(name):
    require_model(name)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    plain = AutoModelForCausalLM.from_pretrained(name).float()
    options = {**tokenizer(TEXTS, return_tensors="pt", padding=True), "do_sample": False}
    options.update(min_new_tokens=32, max_new_tokens=32, pad_token_id=tokenizer.pad_token_id)
    with native_calls() as calls:
        actual = inject(plain).generate(**options)
    assert calls.count("dw_program_run") >= 32
    assert torch.equal(actual, plain.generate(**options))


@torch.no_grad()
def test_whisper():
    require_model(WHISPER)
    plain = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    # No recording is at hand, and Whisper finds words in a warbling tone too.
    time = torch.arange(48_000) / 16_000
    sound = (2 * torch.pi * 180 * time + 40 * (9 * time).sin()).sin() * (5 * time).sin()
    features = AutoFeatureExtractor.from_pretrained(WHISPER)(sound.numpy(), sampling_rate=16_000)
    features = torch.tensor(features.input_features)
    engine = inject(plain)
    for beams in (1, 3):
        options = {"language": "en", "num_beams": beams, "min_new_tokens": 16, "max_new_tokens": 16}
        with native_calls() as calls:
            actual = engine.generate(features, **options)
        assert calls.count("dw_program_run") >= 15
        assert torch.equal(actual, plain.generate(features, **options))


@pytest.mark.slow(group="examples")
def test_the_example():
    require_model(GPT2)
    output = run(
        sys.executable, "examples/generate_text.py", "--tokens", "8", "--beams", "3"
    ).stdout
    assert "each of 8 tokens" in output
    assert output.endswith("The tokens are the same.\n")
