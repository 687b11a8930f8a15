"""Times FusedAdam on a GPU against torch's fused AdamW, stock DeepSpeed and the copy bandwidth.

With no GPU it rehearses on the CPU, at a fraction of the size, and applies no target.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam

from . import gpu_offload, stock, verdicts
from .gpu_timing import DEVICE, HAS_GPU, REPEATS, describe_machine, synchronized
from .optimizers import ACCESSES, LR, WEIGHT_DECAY, parameters, require_agreement
from .race import NEAR_THE_LIMIT, race, speedup

SHRINK, ROUNDS = (1, 31) if HAS_GPU else (64, 1)

_WIDTH = 768
_LAYER = [n * _WIDTH for n in (1, 1, 3 * _WIDTH, 3, _WIDTH, 1, 1, 1, 4 * _WIDTH, 4, 4 * _WIDTH, 1)]
GPT2 = [50257 * _WIDTH, 1024 * _WIDTH, *_LAYER * 12, _WIDTH, _WIDTH]
LARGE = [64 << 20]


def stock_fused_adam(source: Path) -> Callable[..., Any]:
    """Returns a maker of stock's FusedAdam. On a GPU it compiles and uses stock's kernel."""
    file = source / "deepspeed/ops/adam/fused_adam.py"
    spec = importlib.util.spec_from_file_location("deepspeed.ops.adam.stock", file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if HAS_GPU:
        files = ("fused_adam_frontend.cpp", "multi_tensor_adam.cu")
        kernel = stock.compile_op(
            source, [source / "csrc/adam" / name for name in files], ["--use_fast_math"]
        )

    def make(*args: Any, **kwargs: Any) -> Any:
        optimizer = module.FusedAdam(*args, **kwargs)
        if HAS_GPU:
            optimizer.multi_tensor_adam = kernel.multi_tensor_adam
        return optimizer

    return make


def measure(name: str, sizes: list[int], dtype: torch.dtype, makers: dict[str, Any]) -> bool:
    sizes = [-(-size // SHRINK) for size in sizes]
    params = {who: parameters(sizes, dtype, DEVICE) for who in makers}
    steps = {}
    for who, make in makers.items():
        steps[who] = synchronized(make(params[who], lr=LR, weight_decay=WEIGHT_DECAY).step, REPEATS)
        steps[who]()
        require_agreement(params["ours"][0], params[who][0])

    traffic = ACCESSES * sum(sizes) * dtype.itemsize
    source, destination = torch.ones(2, traffic // 8, device=DEVICE)
    copy = synchronized(partial(destination.copy_, source), REPEATS)
    times = race({**steps, "copy": copy}, ROUNDS)
    share = speedup(times, "ours", "copy")
    ratios = {who: speedup(times, "ours", who) for who in makers if who != "ours"}
    if len(sizes) == 1:
        met, target = share >= NEAR_THE_LIMIT, f"{NEAR_THE_LIMIT:.0%} of copy"
    else:
        met, target = min(ratios.values()) > 1, "faster than each peer"
    seconds = median(times["ours"]) / REPEATS
    print(
        f"{name:11}{seconds * 1e3:7.3f} ms {traffic / seconds / 1e9:7.1f} GB/s",
        f"{share:4.0%} of copy",
        *(f"{ratio:.2f}x {who}" for who, ratio in ratios.items()),
        f"(target {target})",
        verdicts.word(met, not HAS_GPU),
        sep="  ",
        flush=True,
    )
    return met or not HAS_GPU


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    stock.add_options(parser)
    parser.add_argument("--offload", action="store_true", help="time whole iterations instead")
    arguments = parser.parse_args()
    if arguments.offload:
        print(describe_machine())
        return verdicts.exit_status([gpu_offload.measure])
    makers: dict[str, Any] = {
        "ours": FusedAdam,
        "torch": lambda *args, **kwargs: torch.optim.AdamW(*args, **kwargs, fused=True),
    }
    with_stock = {**makers, "stock": stock_fused_adam(arguments.stock)} if arguments.stock else {}
    if arguments.build_only:
        return 0
    print(describe_machine())
    measurements = [
        partial(measure, "large-fp32", LARGE, torch.float32, with_stock or makers),
        partial(measure, "gpt2-fp32", GPT2, torch.float32, with_stock or makers),
    ]
    if not with_stock:  # Stock's bfloat16 needs build flags that depend on the card.
        measurements.append(partial(measure, "large-bf16", LARGE, torch.bfloat16, makers))
    return verdicts.exit_status(measurements)


if __name__ == "__main__":
    sys.exit(main())
