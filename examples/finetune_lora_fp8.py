"""Fine-tunes SmolLM2-135M with LoRA over an FP8 base and over a bfloat16 one, and compares them.

Each run stops halfway, and a new process resumes it from the checkpoint. Downloads the model
(270 MB) from Hugging Face the first time.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from deepspeed.linear import Init, LoRAConfig, QuantizationConfig
from single_process import TEXT, peak_bytes, start_engine
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT, BATCH, LR = 48, 1, 1e-3


class Result(NamedTuple):
    losses: list[float]
    base_bytes: int
    peak_bytes: int


def train(name: str, is_quantized: bool, steps: range, folder: str) -> Result:
    torch.manual_seed(0)
    with Init(LoRAConfig(lora_r=8), QuantizationConfig() if is_quantized else None):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT.read_text(encoding="utf-8")).input_ids
    batches = torch.tensor(tokens[: 2 * BATCH * CONTEXT]).view(2, BATCH, CONTEXT)

    losses = []
    engine = start_engine(model, BATCH, {"lr": LR}, bf16={"enabled": True})
    if steps.start:
        # The base comes from the model's own files, so the checkpoint holds only the adapters.
        engine.load_checkpoint(folder, load_module_strict=False)
    for step in steps:
        batch = batches[step % len(batches)].to(engine.device)
        loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    base = (each for key, each in model.named_parameters() if key.endswith("_proj.weight"))
    return Result(losses, sum(each.nbytes for each in base), peak_bytes())


def train_in_halves(name: str, is_quantized: bool, steps: int) -> Result:
    """Trains in two consecutive processes. The second resumes from the first one's checkpoint."""
    halves = []
    with tempfile.TemporaryDirectory() as folder:
        for part in (range(steps // 2), range(steps // 2, steps)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                halves.append(process.submit(train, name, is_quantized, part, folder).result())
    first, second = halves
    peak = max(first.peak_bytes, second.peak_bytes)
    return Result(first.losses + second.losses, first.base_bytes, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    arguments = parser.parse_args()
    fp8, bf16 = (train_in_halves(arguments.model, each, arguments.steps) for each in (True, False))
    print(f"{'':16}{'FP8':>9}{'bfloat16':>10}")
    for step, (ours, plain) in enumerate(zip(fp8.losses, bf16.losses), 1):
        note = "  resumed" if step == arguments.steps // 2 + 1 else ""
        print(f"loss {step:<11}{ours:9.4f}{plain:10.4f}{note}")
    print(f"base weights, MB{fp8.base_bytes / 1e6:9.0f}{bf16.base_bytes / 1e6:10.0f}")
    print(f"peak memory, MB {fp8.peak_bytes / 1e6:9.0f}{bf16.peak_bytes / 1e6:10.0f}")


if __name__ == "__main__":
    main()
