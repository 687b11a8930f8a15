"""Times DeepSpeedCPUAdam against torch.optim.AdamW(fused=True) and the memory bandwidth."""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable
from statistics import median

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from .race import NEAR_THE_LIMIT, race, speedup

ACCESSES = 7  # for each value: four arrays read, three written
LR, WEIGHT_DECAY = 1e-3, 0.01


def parameters(sizes: list[int], dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    params: list[torch.Tensor] = []
    for size in sizes:
        value, grad = (torch.randn(size, generator=generator, device=device) for _ in range(2))
        params.append(torch.nn.Parameter((value * 0.02).to(dtype)))
        params[-1].grad = (grad * 0.01).to(dtype)
    return params


def require_agreement(ours: torch.Tensor, theirs: torch.Tensor) -> None:
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    if not error <= (1e-5 if ours.dtype == torch.float32 else 1e-2):
        raise SystemExit(f"The results differ by {error:.2g}, so the times mean nothing.")


@functools.cache
def time_native_calls() -> list[float]:
    """Returns a list to which each later optimizer step appends its seconds in the library."""
    library = importlib.import_module("_deepwheel.native.library").library()
    step, seconds = library.dw_optimizer_step, []

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        status = step(*arguments)
        seconds.append(time.perf_counter() - start)
        return status

    library.dw_optimizer_step = timed
    return seconds


def measure(name: str, dtype: torch.dtype, sizes: list[int], target: float) -> bool:
    native_seconds = time_native_calls()
    mine, theirs = (parameters(sizes, dtype) for _ in range(2))
    ours = DeepSpeedCPUAdam(mine, lr=LR, weight_decay=WEIGHT_DECAY, fp32_optimizer_states=False)
    peer = torch.optim.AdamW(theirs, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)
    for _ in range(2):
        ours.step()
        peer.step()
    require_agreement(mine[-1], theirs[-1])

    # The bandwidth limit is the faster of two simple torch ops that move as many bytes.
    traffic = ACCESSES * sum(sizes) * dtype.itemsize
    scaled, (summed, addend) = torch.ones(traffic // 8), torch.ones(2, traffic // 12)
    native_seconds.clear()
    times = race(
        {
            "ours": ours.step,
            "peer": peer.step,
            "scale": lambda: scaled.mul_(-1),
            "add": lambda: summed.add_(addend),
        }
    )
    limit = traffic / min(median(times["scale"]), median(times["add"])) / 1e9
    kernel, ratio = traffic / median(native_seconds) / 1e9, speedup(times, "ours", "peer")
    verdict = "met" if ratio >= target else "MISSED"
    if ratio < target and kernel >= NEAR_THE_LIMIT * limit:
        verdict = "missed, with the kernel at the limit"
    print(
        f"{name:11}{median(times['ours']) * 1e3:6.1f} ms  {ratio:.2f}x torch (target {target})",
        f" kernel {kernel:.0f} of {limit:.0f} GB/s  {verdict}",
        flush=True,
    )
    return verdict != "MISSED"


BENCHMARKS: dict[str, Callable[[], bool]] = {
    name: functools.partial(measure, name, dtype, sizes, target)
    for name, dtype, sizes, target in (
        ("adam-fp32", torch.float32, [64 << 20], 1.05),
        ("adam-bf16", torch.bfloat16, [64 << 20], 1.8),
        ("adam-small", torch.float32, [4096] * 2000, 2.5),
    )
}
