"""Times the host's part of a stack call on CUDA, on the simulated runtime with kernels left out."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from .race import race, speedup
from .verdicts import report

TARGET, STEPS = 10, 16


@torch.no_grad()
def measure() -> bool:
    from .models import SHAPES, prompt_of

    def stepper(model: Any) -> Callable[[], None]:
        token, cache = prompt_of(1), model.transformer(prompt_of(4), use_cache=True).cache

        def run() -> None:
            for _ in range(STEPS):
                model.transformer(token, cache=cache, use_cache=True)

        return run

    ctypes.CDLL(os.environ["EMULATOR"]).emulator_skip_kernels()
    plain = SHAPES["thin"].model()
    times = race({"ours": stepper(SHAPES["thin"].injected(plain)), "eager": stepper(plain)}, 9)
    ratio = speedup(times, "ours", "eager")
    return report(
        ratio >= TARGET,
        f"host-share {median(times['ours']) / STEPS * 1e3:6.2f} ms for a stack call of 30 layers",
        f"1/{ratio:.0f} of eager's (target 1/{TARGET})",
    )


def in_the_simulation() -> bool:
    from tools import simulation

    variables = {**os.environ, **simulation.variables()}
    del variables["CUDA_VISIBLE_DEVICES"]
    return subprocess.run([sys.executable, "-m", __name__], env=variables).returncode == 0


BENCHMARKS: dict[str, Callable[[], bool]] = {"host-share": in_the_simulation}

if __name__ == "__main__":
    sys.exit(not measure())
