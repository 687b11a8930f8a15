"""DeepSpeedCPUAdam against torch.optim.AdamW(fused=True), and against the memory's limit."""

from __future__ import annotations

import argparse
import importlib
import sys
import time
from dataclasses import dataclass
from statistics import median

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

from .race import race, speedup

ACCESSES = 7  # for each value: four arrays read, three written
NEAR_THE_LIMIT = 0.9
LR, WEIGHT_DECAY = 1e-3, 0.01


@dataclass(frozen=True)
class Benchmark:
    dtype: torch.dtype
    sizes: list[int]
    target: float


BENCHMARKS = {
    "adam-fp32": Benchmark(torch.float32, [64 << 20], 1.05),
    "adam-bf16": Benchmark(torch.bfloat16, [64 << 20], 1.8),
    "adam-small": Benchmark(torch.float32, [4096] * 2000, 2.5),
}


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


def time_native_calls() -> list[float]:
    """From now on, the seconds that each step spends in the library are added to the result."""
    library = importlib.import_module("_deepwheel.native.library").library()
    step, seconds = library.dw_optimizer_step, []

    def timed(*arguments: object) -> object:
        start = time.perf_counter()
        status = step(*arguments)
        seconds.append(time.perf_counter() - start)
        return status

    library.dw_optimizer_step = timed
    return seconds


def measure(name: str, benchmark: Benchmark, native_seconds: list[float]) -> bool:
    mine, theirs = (parameters(benchmark.sizes, benchmark.dtype) for _ in range(2))
    ours = DeepSpeedCPUAdam(mine, lr=LR, weight_decay=WEIGHT_DECAY, fp32_optimizer_states=False)
    peer = torch.optim.AdamW(theirs, lr=LR, weight_decay=WEIGHT_DECAY, fused=True)
    for _ in range(2):
        ours.step()
        peer.step()
    require_agreement(mine[-1], theirs[-1])

    # The limit: the same traffic, as torch's simplest loops move it. The faster one counts.
    traffic = ACCESSES * sum(benchmark.sizes) * benchmark.dtype.itemsize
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
    verdict = "met" if ratio >= benchmark.target else "MISSED"
    if ratio < benchmark.target and kernel >= NEAR_THE_LIMIT * limit:
        verdict = "missed, with the kernel at the limit"
    print(
        f"{name:11}{median(times['ours']) * 1e3:8.1f}{median(times['peer']) * 1e3:9.1f}"
        f"{ratio:7.2f}{benchmark.target:7.2f}{kernel:12.1f}{limit:11.1f}  {verdict}",
        flush=True,
    )
    return verdict != "MISSED"


def main() -> int:
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print(f"{'':11} ours ms  peer ms  ratio target kernel GB/s limit GB/s")
    native_seconds = time_native_calls()
    results = [measure(name, BENCHMARKS[name], native_seconds) for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
