"""Generates text with a pretrained model, plain and then injected, and compares the two.

Downloads gpt2 (550 MB) from Hugging Face the first time.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def generate(name: str, model: Any, prompt: Any, count: int, beams: int) -> list[int]:
    options = {**prompt, "do_sample": False, "num_beams": beams, "pad_token_id": 0}
    model.generate(**options, max_new_tokens=2)  # The first call sets things up.
    start = time.perf_counter()
    tokens: list[int] = model.generate(**options, max_new_tokens=count)[0].tolist()
    new = len(tokens) - prompt.input_ids.shape[1]
    print(f"{name:9}{(time.perf_counter() - start) / new * 1e3:6.1f} ms for each of {new} tokens")
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--beams", type=int, default=1)
    arguments = parser.parse_args()

    device = deepspeed.get_accelerator().device_name()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device, torch.float32)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    if not prompt.input_ids.numel():
        parser.error("the prompt is empty")
    expected = generate("plain", model, prompt, arguments.tokens, arguments.beams)

    engine = deepspeed.init_inference(model, dtype=torch.float32, replace_with_kernel_inject=True)
    tokens = generate("injected", engine, prompt, arguments.tokens, arguments.beams)
    print(tokenizer.decode(tokens))
    print("The tokens are the same." if tokens == expected else "The tokens DIFFER.")
    return 0 if tokens == expected else 1


if __name__ == "__main__":
    sys.exit(main())
