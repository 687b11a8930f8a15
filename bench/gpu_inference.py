"""Times decoding on a GPU against eager transformers and stock DeepSpeed's injection.

With no GPU it rehearses on the CPU with a tiny model, and applies no target.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers

from . import stock, verdicts
from .gpu_timing import DEVICE, HAS_GPU, REPEATS, describe_machine, synchronized
from .models import SHAPES, WEIGHTS, generate, streamed_weights
from .race import race, speedup

PROMPT, COUNT, ROUNDS = (100, 100, 3) if HAS_GPU else (10, 10, 1)
TARGETS = {"eager": 6.0, "stock": 2.0}  # for JUDGED in float32
JUDGED = "xtts" if HAS_GPU else "tiny"
LARGE, LARGE_COUNT = ("3b", 256) if HAS_GPU else ("tiny", 10)
SHARE_TARGET = 0.75  # of the bandwidth, for LARGE in 16 bits
DONE = "generated"


def serve() -> None:
    """Runs in stock DeepSpeed's process, and generates once for each line of standard input."""
    import deepspeed

    if "+dw" in deepspeed.__version__:
        raise SystemExit(f"{deepspeed.__file__} is not stock DeepSpeed.")
    model = SHAPES[JUDGED].model()
    model = SHAPES[JUDGED].injected(model) if HAS_GPU else model
    for _ in sys.stdin:
        generate(model, PROMPT, COUNT)
        print(f"\n{DONE}", flush=True)


def start_stock(source: Path, stack: ExitStack) -> Callable[[], None]:
    """Starts stock DeepSpeed in its own process. Returns a function that has it generate once."""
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


def measure(name: str, dtype: torch.dtype, others: Mapping[str, Callable[[], object]]) -> bool:
    shape = SHAPES[name]
    plain = shape.model().to(dtype)
    models = {"ours": shape.injected(plain), "eager": plain}
    turns = {
        who: partial(generate, each, PROMPT, COUNT, shape.beams) for who, each in models.items()
    }
    ours, eager = (each() for each in turns.values())
    times = race({**turns, **others}, ROUNDS)
    ratios = {who: speedup(times, "ours", who) for who in TARGETS if who in times}
    targets = TARGETS if (name, dtype) == (JUDGED, torch.float32) else {}
    met = all(ratio >= targets.get(who, 0) for who, ratio in ratios.items())
    print(
        f"decode-{name:9}{dtype!s:15}{median(times['ours']) / COUNT * 1e3:6.2f} ms/token",
        *(
            f"{ratio:.2f}x {who}" + (f" (target {targets[who]})" if targets else "")
            for who, ratio in ratios.items()
        ),
        verdicts.word(met, not HAS_GPU) if targets else "",
        sep="  ",
        flush=True,
    )
    # This comes last because a near-tie can change a token, and the times would then still hold.
    if dtype == torch.float32 and ours != eager:
        raise SystemExit(f"Our tokens differ from eager transformers': {ours}, {eager}")
    return met or not HAS_GPU


def measure_large() -> bool:
    """Times a large model beside a copy, whose bandwidth counts the bytes read and written."""
    shape, met = SHAPES[LARGE], True
    if HAS_GPU and LARGE == "3b" and torch.cuda.mem_get_info()[0] < 22e9:
        print(f"decode-{LARGE} is left out, since it needs 22 GB of free memory.")
        return True
    plain = shape.model().half()
    source, target = torch.ones((2, 1 << (28 if LARGE == "3b" else 10)), device=DEVICE)
    for bits, options in WEIGHTS.items():
        model = shape.injected(plain, **options)
        turns: dict[str, Callable[[], object]] = {
            "ours": partial(generate, model, 4, LARGE_COUNT),
            "copy": synchronized(partial(target.copy_, source), REPEATS),
        }
        times = race(turns, 3)
        seconds = median(times["ours"]) / LARGE_COUNT
        bandwidth = 2 * source.nbytes * REPEATS / median(times["copy"])
        share = sum(each.nbytes for each in streamed_weights(model)) / seconds / bandwidth
        met &= bits != 16 or share >= SHARE_TARGET
        print(
            f"decode-{LARGE:9}{bits:2} bits{seconds * 1e3:14.2f} ms/token",
            f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s",
            f"(target {SHARE_TARGET:.0%})  {verdicts.word(met, not HAS_GPU)}" if bits == 16 else "",
            sep="  ",
            flush=True,
        )
    return met or not HAS_GPU


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=[JUDGED, "3b"], help=", ".join(SHAPES))
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    stock.add_options(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"no model shape is named {', '.join(sorted(unknown))}")
    if arguments.serve:
        serve()
        return 0
    print(f"{describe_machine()}, with transformers {transformers.__version__}")
    with ExitStack() as stack:
        others = {"stock": start_stock(arguments.stock, stack)} if arguments.stock else {}
        if arguments.build_only:
            return 0
        if others:
            return verdicts.exit_status([partial(measure, JUDGED, torch.float32, others)])
    dtypes = (torch.float32, torch.float16)
    names = [name for name in arguments.shapes if name != "3b"]
    measures = [partial(measure, name, dtype, {}) for name in names for dtype in dtypes]
    return verdicts.exit_status([*measures, *[measure_large] * ("3b" in arguments.shapes)])


if __name__ == "__main__":
    sys.exit(main())
