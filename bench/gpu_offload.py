"""Times whole iterations on a GPU with the optimizer offloaded, beside one that is not."""

from __future__ import annotations

from functools import partial
from statistics import median

import torch

from . import training, verdicts
from .gpu_timing import DEVICE, HAS_GPU, synchronized
from .race import race, speedup

MOST_SLOWDOWN, LR = 1.25, 1e-5
# The width, layers and words of a Llama with a billion weights, and a batch of 8,192 tokens
SHAPE, BATCH, ROUNDS = ((2048, 17, 32000), (8, 1024), 5) if HAS_GPU else ((64, 1, 64), (2, 8), 1)
LEAST_MEMORY = 40 << 30  # for the three models, and the resident one's state and activations


def measure() -> bool:
    if HAS_GPU and SHAPE[0] > 64 and torch.cuda.mem_get_info()[0] < LEAST_MEMORY:
        print(f"Not timed: the iteration without offload needs {LEAST_MEMORY >> 30} GiB.")
        return True
    batch = torch.randint(SHAPE[2], BATCH, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    sides, losses = {}, {}
    for name in ("resident", "zero2", "compact"):
        with torch.device(DEVICE):
            model = training.llama(*SHAPE)
        iterate = training.with_deepspeed(model, training.SETUPS[name], LR)
        losses[name] = [iterate(batch) for _ in range(2)][-1]
        sides[name] = synchronized(partial(iterate, batch))
    if not max(losses.values()) - min(losses.values()) < 0.05:
        raise SystemExit(f"The losses differ, so the times mean nothing: {losses}")
    times = race(sides, ROUNDS)
    slowdowns = {name: speedup(times, "resident", name) for name in ("zero2", "compact")}
    for name, slowdown in slowdowns.items():
        print(
            f"offload-{name:8}{median(times[name]) * 1e3:7.0f} ms",
            f"{slowdown:.2f}x the time without offload (target {MOST_SLOWDOWN})",
            verdicts.word(slowdown <= MOST_SLOWDOWN, not HAS_GPU),
            sep="  ",
            flush=True,
        )
    return max(slowdowns.values()) <= MOST_SLOWDOWN or not HAS_GPU
