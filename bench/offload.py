"""Measures an offloaded update's time, memory and loss, beside plain torch and 8-bit peers.

An update is all that an iteration takes beyond the bare forward and backward passes.
"""

from __future__ import annotations

import copy
import importlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import deepspeed
import torch
import transformers
from deepspeed.ops.adam import DeepSpeedCPUAdam

from tools.paths import BUILD

from . import optimizers, perplexity, training
from .race import NEAR_THE_LIMIT, race, speedup
from .training import SETUPS, llama, passes_alone, with_deepspeed, with_torch
from .verdicts import report

LARGE, LR = (1024, 8, 4000), 1e-4  # 111 million weights
TOKENS = torch.arange(8)[None]
FINE_TUNING_LR, FINE_TUNING_STEPS = 2e-5, 300
PEERS = ("bitsandbytes", "torchao")


def speed(name: str, target: float, traffic: int) -> bool:
    """`traffic` is the bytes for each weight that the two passes must read and write."""
    model = llama(*LARGE)
    sides = {
        "ours": partial(with_deepspeed(copy.deepcopy(model), SETUPS[name], LR), TOKENS),
        "torch": partial(with_torch(copy.deepcopy(model), LR), TOKENS),
    }
    ours, theirs = ([each() for _ in range(4)] for each in sides.values())
    if not abs(ours[3] - theirs[3]) < 0.1 * (theirs[0] - theirs[3]):
        raise SystemExit(f"The losses differ, so the times mean nothing: {ours}, {theirs}")
    moved = torch.ones(traffic * model.num_parameters() // 8)
    others: dict[str, Callable[[], object]] = {
        "passes": partial(passes_alone, model, TOKENS),
        "limit": partial(moved.mul_, -1),
    }
    times = {who: median(each) for who, each in race({**sides, **others}, 21).items()}
    own, peer = times["ours"] - times["passes"], times["torch"] - times["passes"]
    return report(
        peer / own >= target or times["limit"] / own >= NEAR_THE_LIMIT,
        f"offload-{name:8}{own * 1e3:5.0f} ms",
        f"{peer / own:.2f}x torch (target {target})",
        f"{times['limit'] / own:.0%} of {2 * moved.nbytes / times['limit'] / 1e9:.0f} GB/s",
    )


def _peak_and_time(name: str, layers: int, in_parts: bool = False) -> tuple[int, int, float]:
    """Returns a model's weights, the bytes of the peak, and the seconds of an iteration."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        setup = training.on_disk(folder) if name == "nvme" else SETUPS[name]
        with_deepspeed(llama(64, 1, 64), setup, LR)(TOKENS)  # for the imports
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, config = training.memory_status("VmRSS"), training.config_of(setup, LR)
        with deepspeed.zero.Init(config_dict_or_path=config, enabled=in_parts):
            model = llama(LARGE[0], layers, LARGE[2])
        count = sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters())
        iterate, seconds = with_deepspeed(model, setup, LR), []
        for _ in range(4):
            start = time.perf_counter()
            iterate(TOKENS)
            seconds.append(time.perf_counter() - start)
        return count, training.memory_status("VmHWM") - before, median(seconds[1:])


def memory(name: str, most: float) -> bool:
    count, peak, _ = _peak_and_time(name, LARGE[1])
    return report(
        peak / count <= most, f"memory-{name:8}{peak / count:5.1f} bytes a weight (target {most})"
    )


def growth(name: str, most_bytes: float) -> bool:
    """Compares a model with one of ten times the weights. On disk, both come from zero.Init."""
    found = []
    for layers in (8, 86):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found.append(process.submit(_peak_and_time, name, layers, name == "nvme").result())
    (few, low, quick), (many, high, slow) = found
    added = (high - low) / (many - few)
    return report(
        slow / quick * NEAR_THE_LIMIT <= many / few and added <= most_bytes,
        f"growth-{name:8}{many / few:.1f}x the weights",
        f"{slow / quick:.1f}x the time ({quick:.2f} s to {slow:.2f} s)",
        f"{added:.2f} bytes for each added weight (target {most_bytes})",
    )


def loss(name: str, most: float) -> bool:
    """Takes steps as small as those of fine-tuning, which rounding to nearest would drop."""
    source = torch.Generator().manual_seed(1)
    starts = torch.randint(64, (FINE_TUNING_STEPS, 8, 1), generator=source)
    data = (starts + 3 * torch.arange(16)) % 64
    sides = (
        with_deepspeed(llama(128, 2, 64), SETUPS[name], FINE_TUNING_LR),
        with_torch(llama(128, 2, 64), FINE_TUNING_LR),
    )
    ours, theirs = (mean([*map(iterate, data)][-20:]) for iterate in sides)
    return report(
        ours / theirs <= most, f"loss-{name:8}{ours / theirs:.3f} of float32's (target {most})"
    )


def real_loss(most: float) -> bool:
    """Fine-tunes distilgpt2 with the compact settings, and with float32 masters and moments."""
    name, length = "distilbert/distilgpt2", 48
    tokens = transformers.AutoTokenizer.from_pretrained(name)(perplexity.text()).input_ids
    windows = torch.tensor(tokens).unfold(0, length, length)[:, None]
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    held_out, data = windows[order[:60]], windows[order[60 : 60 + FINE_TUNING_STEPS]]
    losses = {}
    for who in ("untuned", "float32", "compact"):
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        model.loss_type = "ForCausalLM"
        with training.QuickMatmuls():  # type: ignore[no-untyped-call]
            if who == "float32":
                [*map(with_torch(model, FINE_TUNING_LR), data)]
            elif who == "compact":
                [*map(with_deepspeed(model, SETUPS[who], FINE_TUNING_LR), data)]
            with torch.no_grad():
                losses[who] = mean(model(each, labels=each).loss.item() for each in held_out)
    return report(
        losses["compact"] <= most * losses["float32"],
        f"loss-distilgpt2 after {len(data)} steps",
        *(f"{who} {value:.4f}" for who, value in losses.items()),
        f"(target {most} of float32's)",
    )


def _peer_classes() -> dict[str, Any]:
    training.add_peers("8-bit-peers", *PEERS)
    return {each: importlib.import_module(f"{each}.optim").AdamW8bit for each in PEERS}


def against_8_bit_peers() -> bool:
    """Times one step over bfloat16 weights. torchao compiles its step, and so needs a compiler."""
    makers = {"ours": partial(DeepSpeedCPUAdam, state_bits=8), **_peer_classes()}
    params = {who: optimizers.parameters([4 << 20] * 16, torch.bfloat16) for who in makers}
    steps = {}
    for who, make in makers.items():
        steps[who] = make(params[who], lr=LR, weight_decay=0.01).step
        for _ in range(2):
            steps[who]()
        optimizers.require_agreement(params["ours"][0], params[who][0])
    times = race(steps, 7)
    ratios = {who: speedup(times, "ours", who) for who in PEERS}
    return report(
        min(ratios.values()) > 1,
        f"adam-8bit  {median(times['ours']) * 1e3:6.1f} ms",
        *(f"{ratio:.2f}x {who}" for who, ratio in ratios.items()),
    )


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "offload-zero2": partial(speed, "zero2", 1.2, 32),
    "offload-zero3": partial(speed, "zero3", 1.1, 32),
    "offload-compact": partial(speed, "compact", 2.0, 14),
    **{
        f"memory-{name}": partial(memory, name, most)
        for name, most in {"zero2": 19, "zero3": 19, "nvme": 8, "bf16": 11, "compact": 9}.items()
    },
    "growth-compact": partial(growth, "compact", 9),
    "growth-nvme": partial(growth, "nvme", 2.2),
    **{f"loss-{name}": partial(loss, name, 1.02) for name in ("bf16", "compact")},
    "loss-distilgpt2": partial(real_loss, 1.01),
    "adam-8bit": against_8_bit_peers,
}
