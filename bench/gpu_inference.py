"""Decoding on a GPU, against eager transformers and stock DeepSpeed's injection.

With no GPU it rehearses on the CPU with a tiny model, and judges nothing.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

from .models import HAS_GPU, SHAPES, generate
from .race import race, speedup

PROMPT, COUNT, ROUNDS = 100, 100, 5
TARGETS = {"eager": 4.0, "stock": 1.5}  # for the first shape
JUDGED, *OTHERS = ("xtts", "indextts", "gpt2") if HAS_GPU else ("tiny",)
DONE = "generated"


def serve() -> None:
    """In stock DeepSpeed's process: one generation for each line that comes in."""
    import deepspeed

    if "+dw" in deepspeed.__version__:
        raise SystemExit(f"{deepspeed.__file__} is not stock DeepSpeed.")
    model = SHAPES[JUDGED].model()
    model = SHAPES[JUDGED].injected(model) if HAS_GPU else model
    for _ in sys.stdin:
        generate(model, PROMPT, COUNT)
        print(f"\n{DONE}", flush=True)


def start_stock(source: Path, stack: ExitStack) -> Callable[[], None]:
    command = [sys.executable, "-m", "bench.gpu_inference", "--serve"]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join([str(source), *sys.path])}
    pipe = subprocess.PIPE
    server = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables)
    stack.enter_context(server)

    def take_turn() -> None:
        print(file=server.stdin, flush=True)
        for line in server.stdout or ():
            if line.strip() == DONE:
                return
            print(line, end="")
        raise SystemExit("Stock DeepSpeed failed.")

    take_turn()  # compiles its kernels
    return take_turn


def measure(name: str, dtype: torch.dtype, others: dict[str, Callable[[], object]]) -> bool:
    shape = SHAPES[name]
    plain = shape.model().to(dtype)
    models = {"ours": shape.injected(plain), "eager": plain}
    turns = {
        who: partial(generate, each, PROMPT, COUNT, shape.beams) for who, each in models.items()
    }
    ours, eager = (each() for each in turns.values())
    if dtype == torch.float32 and ours != eager:
        raise SystemExit(f"The tokens differ, so the times mean nothing: {ours}, {eager}")
    times = race({**turns, **others}, ROUNDS)
    ratios = {who: speedup(times, "ours", who) for who in TARGETS if who in times}
    is_judged = HAS_GPU and (name, dtype) == (JUDGED, torch.float32)
    met = all(ratio >= TARGETS[who] for who, ratio in ratios.items())
    print(
        f"decode-{name:9}{dtype!s:15}{median(times['ours']) / COUNT * 1e3:6.2f} ms/token",
        *(f"{ratio:.2f}x {who}" for who, ratio in ratios.items()),
        ("met" if met else "MISSED") if is_judged else "",
        sep="  ",
        flush=True,
    )
    return met or not is_judged


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", type=Path, help="a folder with stock's package; needs nvcc")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve()
        return 0
    where = torch.cuda.get_device_name() if HAS_GPU else "the CPU"
    print(f"torch {torch.__version__} and transformers {transformers.__version__} on {where}")
    if arguments.stock:
        with ExitStack() as stack:
            met = measure(JUDGED, torch.float32, {"stock": start_stock(arguments.stock, stack)})
        return 0 if met else 1
    dtypes = (torch.float32, torch.float16)
    results = [measure(name, dtype, {}) for name in (JUDGED, *OTHERS) for dtype in dtypes]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
