"""Trains a small GPT-2 from scratch, on bytes of text, with ZeRO-2 and optimizer offload."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from single_process import TEXT, start_engine
from tqdm import tqdm
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT, BATCH = 64, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--text", type=Path, default=TEXT, help="any file; it is read as bytes")
    arguments = parser.parse_args()
    try:
        tokens = torch.tensor(list(arguments.text.read_bytes()))
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}")
    if len(tokens) <= CONTEXT or arguments.steps < 1:
        parser.error(f"training needs a step or more, and over {CONTEXT} bytes of text")

    torch.manual_seed(0)
    shape = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 128, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=None, eos_token_id=None))
    model.loss_type = "ForCausalLM"

    losses = []
    engine = start_engine(model, BATCH, {"lr": 3e-3, "weight_decay": 0.01})
    for _ in (progress := tqdm(range(arguments.steps), unit="step")):
        starts = torch.randint(len(tokens) - CONTEXT, (BATCH, 1))
        batch = tokens[starts + torch.arange(CONTEXT)].to(engine.device)
        loss = engine(input_ids=batch, labels=batch).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    optimizer = type(engine.basic_optimizer).__name__
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps of {optimizer}")


if __name__ == "__main__":
    main()
