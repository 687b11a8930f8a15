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
    llama: tuple[int, int] | None = None  # its key heads and the width of its MLP, if not GPT-2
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
        kind = transformers.LlamaForCausalLM if self.llama else transformers.GPT2LMHeadModel
        if self.llama:
            settings.update(zip(("num_key_value_heads", "intermediate_size"), self.llama))
            settings.update(tie_word_embeddings=True)
        with torch.device(DEVICE):
            model = kind(kind.config_class(**settings)).eval()
        return model.half().float() if self.is_rounded else model

    def injected(self, model: Any, **options: Any) -> Any:
        options, model = {"dtype": model.dtype, **options}, copy.deepcopy(model)
        model = model.half() if self.is_rounded else model
        return deepspeed.init_inference(model, replace_with_kernel_inject=True, **options).module


SHAPES = {
    "gpt2": Shape(12, 768, 12, 50257),
    "xtts": Shape(30, 1024, 16, 1026, is_rounded=True),
    "indextts": Shape(24, 1280, 20, 8194, beams=3),
    "135m": Shape(30, 576, 9, 49152, llama=(3, 1536)),  # SmolLM2's
    "500m": Shape(24, 896, 14, 151936, llama=(2, 4864)),  # Qwen2.5's
    "3b": Shape(28, 3072, 24, 128256, llama=(8, 8192)),  # Llama 3.2's
    "thin": Shape(30, 32, 2, 1026),  # so little arithmetic that the host takes the time
    "tiny": Shape(2, 64, 4, 300),  # for rehearsals
}

# The options of init_inference() for weights of so many bits
WEIGHTS: dict[int, dict[str, Any]] = {
    16: {"dtype": torch.float16},
    8: {"dtype": torch.int8},
    4: {"dtype": torch.int8, "quant": {"weight": {"num_bits": 4}}},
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
    """Returns the weight matrices and their scales, which each decode step reads in full."""
    modules = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
    return [weight for each in modules for weight in each.parameters(False) if weight.dim() == 2]
