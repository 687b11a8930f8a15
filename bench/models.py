"""The models that the inference benchmarks time, with random weights."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import deepspeed
import torch
import transformers

from .gpu_timing import DEVICE


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int
    beams: int = 1
    is_llama: bool = False
    is_rounded: bool = False  # to float16, as speech apps do before they ask for float32

    def model(self, positions: int = 1024) -> Any:
        torch.manual_seed(0)
        settings = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": positions,
            "attn_implementation": "eager",
            **dict.fromkeys(("bos_token_id", "eos_token_id")),
        }
        kind = transformers.LlamaForCausalLM if self.is_llama else transformers.GPT2LMHeadModel
        if self.is_llama:
            settings.update(num_key_value_heads=self.heads // 3, tie_word_embeddings=True)
            settings.update(intermediate_size=self.width * 8 // 3)
        with torch.device(DEVICE):
            model = kind(kind.config_class(**settings)).eval()
        return model.half().float() if self.is_rounded else model

    def injected(self, model: Any) -> Any:
        dtype, model = model.dtype, copy.deepcopy(model)
        model = model.half() if self.is_rounded else model
        return deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True).module


SHAPES = {
    "gpt2": Shape(12, 768, 12, 50257),
    "xtts": Shape(30, 1024, 16, 1026, is_rounded=True),
    "indextts": Shape(24, 1280, 20, 8194, beams=3),
    "smollm": Shape(30, 576, 9, 49152, is_llama=True),
    "thin": Shape(30, 32, 2, 1026),  # so little arithmetic that the host takes the time
    "tiny": Shape(2, 64, 4, 300),  # for rehearsals
}


def prompt_of(length: int) -> torch.Tensor:
    return (torch.arange(length, device=DEVICE) % 200 + 100)[None]


def generate(model: Any, length: int, count: int, beams: int = 1) -> list[int]:
    """Generates `count` tokens after a prompt of `length` tokens, and returns the new ones."""
    prompt = prompt_of(length)
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    sequences = model.generate(prompt, max_new_tokens=count, num_beams=beams, **options)
    tokens: list[int] = sequences[0, length:].tolist()
    return tokens


def streamed_weights(model: Any) -> list[torch.Tensor]:
    """Returns the weight matrices that each decode step reads in full."""
    modules = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
    return [weight for each in modules for weight in each.parameters(False) if weight.dim() == 2]
