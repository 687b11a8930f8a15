"""Fine-tunes distilgpt2 with ZeRO-2 offload and with plain torch, and compares the losses.

Downloads the model (350 MB) from Hugging Face the first time.
"""

from __future__ import annotations

import argparse
import copy
import sys

import torch
from single_process import MAX_GRAD_NORM, TEXT, start_engine
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT, BATCH, TOLERANCE = 48, 2, 1e-3
LR, WEIGHT_DECAY = 1e-4, 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(TEXT.read_text(encoding="utf-8")).input_ids)
    batches = tokens.unfold(0, BATCH * CONTEXT, BATCH * CONTEXT).reshape(-1, BATCH, CONTEXT)
    # In eval mode there is no dropout, so both runs compute the same thing.
    model = AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    model.loss_type = "ForCausalLM"
    plain = copy.deepcopy(model)

    largest_gap = 0.0
    engine = start_engine(model, BATCH, {"lr": LR, "weight_decay": WEIGHT_DECAY})
    plain.to(engine.device)
    optimizer = torch.optim.AdamW(plain.parameters(), lr=LR, weight_decay=WEIGHT_DECAY)
    print("step  deepspeed      torch")
    for step in range(arguments.steps):
        batch = batches[step % len(batches)].to(engine.device)
        ours = engine(input_ids=batch, labels=batch).loss
        engine.backward(ours)
        engine.step()

        theirs = plain(input_ids=batch, labels=batch).loss
        theirs.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()

        print(f"{step + 1:4} {ours.item():10.5f} {theirs.item():10.5f}", flush=True)
        gap = (ours - theirs).abs().nan_to_num(torch.inf).item()
        largest_gap = max(largest_gap, gap)
    print(f"largest gap {largest_gap:.1e}")
    return 0 if largest_gap <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
