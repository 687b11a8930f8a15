"""Measures LoRA over our quantized base, beside PEFT over bfloat16 and bitsandbytes' 4 bits."""

from __future__ import annotations

import importlib
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import transformers
from _deepwheel.native.matmul import cpu_multiplies
from deepspeed.linear import Init, LoRAConfig, QuantizationConfig
from torch import Tensor

from tools.paths import BUILD

from . import perplexity, training
from .race import race, speedup
from .verdicts import report

RANK, ALPHA, LR = 16, 32, 2e-4
TOKENS, ROUNDS, REAL_STEPS = 256, 5, 100
OURS = {"fp8": QuantizationConfig(), "4-bit": QuantizationConfig(q_bits=4, group_size=64)}
PEERS = ("bfloat16", "bitsandbytes")
MOST_MEMORY, MOST_TIME = {"fp8": 0.7, "4-bit": 0.5}, 1.1  # as shares of bfloat16's


def _add_peers() -> None:
    training.add_peers("lora-peers", "peft==0.22.0", "bitsandbytes==0.51.0")
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", FutureWarning)


def _save_model(folder: str, width: int = 1536, layers: int = 20, words: int = 32000) -> None:
    """Saves a random Llama, by default of 553 million weights."""
    shape = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": words}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "tie_word_embeddings": True}
    kind: Any = transformers.LlamaForCausalLM
    config = kind.config_class(**shape, **heads, num_hidden_layers=layers)
    torch.manual_seed(0)
    kind._from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _model(who: str, source: str) -> Any:
    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, "use_cache": False}
    if who in OURS:
        with Init(LoRAConfig(RANK, ALPHA), OURS[who]):
            return transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    if who == "bitsandbytes":
        settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, **settings
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
    peft = importlib.import_module("peft")
    lora = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LoRAConfig().target_mods)
    return peft.get_peft_model(model, lora)


def _matmuls(who: str) -> AbstractContextManager[object]:
    """Without bfloat16 instructions a peer's step would take minutes, so it gets some help."""
    is_helped = who in PEERS and not cpu_multiplies(torch.bfloat16)
    return training.QuickMatmuls() if is_helped else nullcontext()  # type: ignore[no-untyped-call]


def _trainer(who: str, model: Any) -> training.Iteration:
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, LR, weight_decay=0.0, fused=True)

    def iterate(batch: Tensor) -> float:
        with _matmuls(who):
            loss = training.passes_alone(model.train(), batch)
        optimizer.step()
        return loss

    return iterate


def _peak(who: str, folder: str) -> int:
    """Returns the bytes above an idle process of loading and two steps."""

    def job(name: str, tokens: int) -> None:
        model = _model(who, f"{folder}/{name}")
        model.gradient_checkpointing_enable({"use_reentrant": False})
        iterate = _trainer(who, model)
        for _ in range(2):
            iterate(torch.arange(tokens)[None])

    _add_peers()
    job("tiny", 8)  # for the imports
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = training.memory_status("VmRSS")
    job("large", TOKENS)
    return training.memory_status("VmHWM") - idle


def memory() -> bool:
    _add_peers()
    peaks = {}
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        _save_model(f"{folder}/large")
        _save_model(f"{folder}/tiny", 192, 1, 64)
        for who in (*PEERS, *OURS):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks[who] = process.submit(_peak, who, folder).result()
    shares = {who: each / peaks["bfloat16"] for who, each in peaks.items()}
    return report(
        all(shares[who] <= most for who, most in MOST_MEMORY.items()),
        "lora-memory",
        *(f"{who} {peaks[who] / 1e6:.0f} MB, {shares[who]:.0%}" for who in peaks),
        f"(targets {MOST_MEMORY})",
    )


def speed() -> bool:
    _add_peers()
    batch = torch.arange(TOKENS)[None]
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        _save_model(folder)
        steps = {who: partial(_trainer(who, _model(who, folder)), batch) for who in (*OURS, *PEERS)}
        losses = [step() for step in steps.values()]
        if max(losses) - min(losses) > 0.1:
            raise SystemExit(f"The losses differ, so the times mean nothing: {losses}")
        times = race(steps, ROUNDS)
    ratios = {(who, peer): 1 / speedup(times, who, peer) for who in OURS for peer in PEERS}
    return report(
        all(each <= (MOST_TIME if peer == "bfloat16" else 1) for (_, peer), each in ratios.items()),
        "lora-step",
        *(f"{who} {median(each):.2f} s" for who, each in times.items()),
        *(f"{who} takes {each:.2f} of {peer}'s" for (who, peer), each in ratios.items()),
        f"(targets {MOST_TIME} and 1)",
    )


def real_loss() -> bool:
    """Fine-tunes SmolLM2-135M on each base, and reports the loss on held-out text."""
    _add_peers()
    name, length = perplexity.MODELS["smollm"], 64
    tokens = transformers.AutoTokenizer.from_pretrained(name)(perplexity.text()).input_ids
    windows = torch.tensor(tokens).unfold(0, length, length)[:, None]
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    held_out, data = windows[order[:40]], windows[order[40 : 40 + REAL_STEPS]]

    def loss(who: str, model: Any) -> float:
        with torch.no_grad(), _matmuls(who):
            return mean(float(model.eval()(each, labels=each).loss) for each in held_out)

    losses = {}
    for who in (*PEERS, *OURS):
        # Two models, since bitsandbytes' layers stop passing gradients once they have run in eval.
        before, model = loss(who, _model(who, name)), _model(who, name)
        [*map(_trainer(who, model), data)]
        losses[who] = before, loss(who, model)
    return report(
        all(after < before for before, after in losses.values()),
        f"lora-loss over {len(data)} steps",
        *(f"{who} {before:.3f} to {after:.3f}" for who, (before, after) in losses.items()),
    )


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "lora-memory": memory,
    "lora-step": speed,
    "lora-loss": real_loss,
}
