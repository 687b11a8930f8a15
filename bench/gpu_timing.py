"""Times work on a GPU, either as a caller sees it or by its kernels alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .race import Times

HAS_GPU = torch.cuda.is_available()
DEVICE, REPEATS = ("cuda", 10) if HAS_GPU else ("cpu", 1)
CYCLES_PER_SECOND = 3e9  # about the clock of the fastest GPUs
KERNEL_REPEATS = 4  # few enough that a whole layer's launches fit in the driver's queue


def describe_machine() -> str:
    return f"torch {torch.__version__} on {torch.cuda.get_device_name() if HAS_GPU else 'the CPU'}"


def synchronized(work: Callable[[], object], repeats: int = 1) -> Callable[[], None]:
    """Returns a function that calls `work` so many times, and then waits for the GPU."""

    def run() -> None:
        for _ in range(repeats):
            work()
        if HAS_GPU:
            torch.cuda.synchronize()

    return run


def race_kernels(contenders: Mapping[str, Callable[[], object]], rounds: int) -> tuple[Times, bool]:
    """Returns the seconds that each call spends on the GPU, measured with CUDA events.

    Two events around a short kernel would time the Python that launches it. So the GPU first
    spins for longer than Python needs to queue the calls. The second result says if that held
    in most rounds for every contender.
    """
    cuda: Any = torch.cuda
    times: Times = {name: [] for name in contenders}
    host_seconds, late = dict.fromkeys(contenders, 0.0), dict.fromkeys(contenders, 0)
    for index in range(-1, rounds):  # The first pass only finds the host's time.
        for name in reversed(times) if index % 2 else times:
            start, end = (cuda.Event(enable_timing=True) for _ in range(2))
            # The cap matters for a call that synchronizes, whose host time includes the spin.
            cuda._sleep(int(min(2 * host_seconds[name] + 2e-4, 0.1) * CYCLES_PER_SECOND))
            began = time.perf_counter()
            start.record()
            for _ in range(KERNEL_REPEATS):
                contenders[name]()
            end.record()
            host_seconds[name] = time.perf_counter() - began
            was_late = start.query()
            end.synchronize()
            if index >= 0:
                times[name].append(start.elapsed_time(end) / 1e3 / KERNEL_REPEATS)
                late[name] += was_late
    return times, max(late.values()) < rounds / 2
