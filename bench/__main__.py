"""Times deepwheel on the CPU beside its peers. Fails if a target is missed."""

from __future__ import annotations

import argparse
import os
import sys


def main() -> int:
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", DS_ACCELERATOR="cpu")
    import torch

    from . import files, inference, layers, optimizers, quantizers

    benchmarks = {**optimizers.BENCHMARKS, **inference.BENCHMARKS, **quantizers.BENCHMARKS}
    benchmarks.update(layers.BENCHMARKS)
    if sys.platform == "linux":
        benchmarks.update(files.BENCHMARKS)
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(benchmarks))
    names = parser.parse_args().names or list(benchmarks)
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    results = [benchmarks[name]() for name in names]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
