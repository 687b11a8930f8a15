"""FusedAdam on a GPU, against torch's fused AdamW, stock DeepSpeed and the copy bandwidth.

With no GPU it rehearses on the CPU, at a fraction of the size, and judges nothing.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam

from .optimizers import ACCESSES, LR, WEIGHT_DECAY, parameters, require_agreement
from .race import NEAR_THE_LIMIT, race, speedup

HAS_GPU = torch.cuda.is_available()
DEVICE, SHRINK, REPEATS = ("cuda", 1, 10) if HAS_GPU else ("cpu", 64, 1)

_WIDTH = 768
_LAYER = [n * _WIDTH for n in (1, 1, 3 * _WIDTH, 3, _WIDTH, 1, 1, 1, 4 * _WIDTH, 4, 4 * _WIDTH, 1)]
GPT2 = [50257 * _WIDTH, 1024 * _WIDTH, *_LAYER * 12, _WIDTH, _WIDTH]
LARGE = [64 << 20]


def stock_op(source: Path, files: list[Path], more_flags: list[str], *link_flags: str) -> Any:
    from torch.utils.cpp_extension import load

    folder = files[0].parent
    flags = ["-O3", "-DVERSION_GE_1_1", "-DVERSION_GE_1_3", "-DVERSION_GE_1_5"]
    return load(
        f"stock_{folder.name}",
        list(map(str, files)),
        extra_cflags=[*flags, *(each for each in more_flags if each.startswith("-D"))],
        extra_cuda_cflags=[*flags, *more_flags],
        extra_ldflags=list(link_flags),
        extra_include_paths=list(map(str, (source / "csrc/includes", folder, folder / "includes"))),
    )


def stock_fused_adam(source: Path) -> Callable[..., Any]:
    """DeepSpeed's own class with, on a GPU, its own kernel, compiled from its unpacked sdist."""
    file = source / "deepspeed/ops/adam/fused_adam.py"
    spec = importlib.util.spec_from_file_location("deepspeed.ops.adam.stock", file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if HAS_GPU:
        files = ("fused_adam_frontend.cpp", "multi_tensor_adam.cu")
        kernel = stock_op(
            source, [source / "csrc/adam" / name for name in files], ["--use_fast_math"]
        )

    def make(*args: Any, **kwargs: Any) -> Any:
        optimizer = module.FusedAdam(*args, **kwargs)
        if HAS_GPU:
            optimizer.multi_tensor_adam = kernel.multi_tensor_adam
        return optimizer

    return make


def to_the_end(work: Callable[[], object]) -> Callable[[], None]:
    def repeated() -> None:
        for _ in range(REPEATS):
            work()
        if HAS_GPU:
            torch.cuda.synchronize()

    return repeated


def measure(name: str, sizes: list[int], dtype: torch.dtype, makers: dict[str, Any]) -> bool:
    sizes = [-(-size // SHRINK) for size in sizes]
    params = {who: parameters(sizes, dtype, DEVICE) for who in makers}
    steps = {}
    for who, make in makers.items():
        steps[who] = to_the_end(make(params[who], lr=LR, weight_decay=WEIGHT_DECAY).step)
        steps[who]()
        require_agreement(params["ours"][0], params[who][0])

    traffic = ACCESSES * sum(sizes) * dtype.itemsize
    source, destination = torch.ones(2, traffic // 8, device=DEVICE)
    times = race({**steps, "copy": to_the_end(lambda: destination.copy_(source))})
    share = speedup(times, "ours", "copy")
    ratios = {who: speedup(times, "ours", who) for who in makers if who != "ours"}
    met = share >= NEAR_THE_LIMIT if len(sizes) == 1 else min(ratios.values()) > 1
    seconds = median(times["ours"]) / REPEATS
    print(
        f"{name:11}{seconds * 1e3:7.3f} ms {traffic / seconds / 1e9:7.1f} GB/s",
        f"{share:4.0%} of copy",
        *(f"{ratio:.2f}x {who}" for who, ratio in ratios.items()),
        ("met" if met else "MISSED") if HAS_GPU else "rehearsal",
        sep="  ",
        flush=True,
    )
    return met or not HAS_GPU


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", type=Path, help="an unpacked DeepSpeed sdist; needs nvcc")
    stock = parser.parse_args().stock
    makers: dict[str, Any] = {
        "ours": FusedAdam,
        "torch": lambda *args, **kwargs: torch.optim.AdamW(*args, **kwargs, fused=True),
    }
    if stock:
        makers["stock"] = stock_fused_adam(stock)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if HAS_GPU else 'the CPU'}")
    results = [
        measure("large-fp32", LARGE, torch.float32, makers),
        measure("gpt2-fp32", GPT2, torch.float32, makers),
    ]
    makers.pop("stock", None)  # Its bfloat16 needs build flags that depend on the card.
    results.append(measure("large-bf16", LARGE, torch.bfloat16, makers))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
