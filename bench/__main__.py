"""Runs the CPU benchmarks that are named, or all of them. Fails if a speed target is missed."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor


def main() -> int:
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", DS_ACCELERATOR="cpu")
    import torch

    from . import (
        attention,
        checkpoints,
        checksums,
        files,
        host,
        inference,
        layers,
        llama,
        lora,
        offload,
        optimizers,
        perplexity,
        prompts,
        quantizers,
        whisper,
    )

    benchmarks = {**optimizers.BENCHMARKS, **inference.BENCHMARKS, **quantizers.BENCHMARKS}
    benchmarks.update(**prompts.BENCHMARKS, **whisper.BENCHMARKS)
    benchmarks.update(**llama.BENCHMARKS, **perplexity.BENCHMARKS)
    benchmarks.update(**layers.BENCHMARKS, **checksums.BENCHMARKS)
    if sys.platform == "linux":
        benchmarks.update(**files.BENCHMARKS, **checkpoints.BENCHMARKS, **host.BENCHMARKS)
        benchmarks.update(**offload.BENCHMARKS, **lora.BENCHMARKS, **attention.BENCHMARKS)
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    names = parser.parse_args().names
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    cores = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    print(f"torch {torch.__version__}, {cores}", flush=True)
    verdicts = []
    for name in names or benchmarks:
        # A process each: the heap that one benchmark leaves behind changes the next one's times.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            verdicts.append(process.submit(benchmarks[name]).result())
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
