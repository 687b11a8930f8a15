"""Fine-tunes a real model with bfloat16 master weights and moments in 8 bits.

The host then needs 6 bytes for each weight, and a GPU, if there is one, needs 2 beside the
activations. Downloads the model (350 MB) from Hugging Face the first time.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from single_process import TEXT, peak_bytes, start_engine
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 32


def mean_loss(model: Any, windows: torch.Tensor) -> float:
    model.eval()
    with torch.no_grad():
        losses = [model(input_ids=each, labels=each).loss.item() for each in windows]
    return float(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", help="a folder for the tuned model")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(encoding="utf-8-sig")).input_ids
    if len(tokens) < 2 * CONTEXT:
        parser.error(f"{options.text} has {len(tokens)} tokens. Give it at least {2 * CONTEXT}.")
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.loss_type = "ForCausalLM"
    engine = start_engine(
        model,
        batch_size=1,
        adamw={"lr": 2e-5, "state_bits": 8},
        bf16={"enabled": True, "bf16_master_weights_and_grads": True},
    )
    windows = torch.tensor(tokens, device=engine.device).unfold(0, CONTEXT, CONTEXT)[:, None]
    held = min(max(len(windows) // 5, 1), 50)
    data, held_out = windows[:-held], windows[-held:]

    print(f"held-out loss before: {mean_loss(engine, held_out):.3f}")
    engine.train()
    for step in range(options.steps):
        batch = data[step % len(data)]
        engine.backward(engine(input_ids=batch, labels=batch).loss)
        engine.step()
    print(f"held-out loss after:  {mean_loss(engine, held_out):.3f}")
    print(f"{model.num_parameters() / 1e6:.0f}M weights, peak memory {peak_bytes() / 1e6:.0f} MB")
    if options.output:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
