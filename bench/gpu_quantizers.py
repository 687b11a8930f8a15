"""Times FP8 weights on a GPU against the copy bandwidth and a bfloat16 matmul.

With --stock it compares our quantized bytes with stock DeepSpeed's instead. With no GPU it
rehearses on the CPU at a fraction of the size, compares with itself, and applies no target.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from deepspeed.ops.fp_quantizer import FP_Quantize
from deepspeed.ops.op_builder import FPQuantizerBuilder, QuantizerBuilder
from torch import Tensor

from . import stock, verdicts
from .gpu_timing import DEVICE, HAS_GPU, REPEATS, describe_machine, synchronized
from .quantizers import CONFIG, quantized_layer, random_weights, require_close
from .race import race, speedup

# Far larger than any GPU's cache, and long enough to hide Python's share.
SHAPE = (28672, 8192) if HAS_GPU else (256, 512)
COPY_TARGET = 0.7
MATMUL_TARGETS = {1: 1.5, 8: 0, 16: 0, 17: 0, 512: 0}  # by batch size; 0 is no target
FORMATS = ((2, 1), (3, 2), (4, 3), (5, 2), (4, 7))


def judge(name: str, ours: Callable[[], object], peer: Callable[[], object], target: float) -> bool:
    turns = {"ours": synchronized(ours, REPEATS), "peer": synchronized(peer, REPEATS)}
    race(turns, 1)
    times = race(turns)
    ratio = speedup(times, "ours", "peer")
    print(
        f"{name:28}{median(times['ours']) / REPEATS * 1e3:7.3f} ms  {ratio:.2f}x",
        f"(target {target})  {verdicts.word(ratio >= target, not HAS_GPU)}" if target else "",
        sep="  ",
        flush=True,
    )
    return ratio >= target or not HAS_GPU


def conversions(weight: Tensor) -> bool:
    quantizer = FP_Quantize(CONFIG)
    packed = quantizer.quantize(weight)
    require_close(quantizer.dequantize(packed), weight)
    source, destination = torch.ones(2, (weight.nbytes + packed.nbytes) // 8, device=DEVICE)
    copy = partial(destination.copy_, source)
    met = [
        judge("quantize, to a copy", partial(quantizer.quantize, weight), copy, COPY_TARGET),
        judge("dequantize, to a copy", partial(quantizer.dequantize, packed), copy, COPY_TARGET),
    ]
    return all(met)


@torch.no_grad()
def matmul(weight: Tensor, rows: int, target: float) -> bool:
    layer, x = quantized_layer(weight), torch.randn(rows, SHAPE[1], device=DEVICE).bfloat16()
    plain = partial(torch.nn.functional.linear, x, weight)
    require_close(layer(x), plain())
    return judge(f"batch of {rows}, to bfloat16", partial(layer, x), plain, target)


def is_same(name: str, ours: Tensor, theirs: Tensor) -> bool:
    differing = int((ours != theirs).sum())
    print(f"{name:28}{differing} of {ours.numel()} differ from stock", flush=True)
    return differing == 0


def minifloat_bytes(theirs: Any) -> Iterator[bool]:
    [values], ours = random_weights(1, 1024, 512, device=DEVICE), FPQuantizerBuilder().load()
    for exponent, mantissa in FORMATS:
        bits, name = 1 + exponent + mantissa, f"E{exponent}M{mantissa}"
        packed = values.new_zeros((2, 1024, 64 * bits + 4), dtype=torch.uint8)
        for op, out in zip((ours, theirs), packed):
            op.quantize(out, values, 512, False, bits, mantissa)
        yield is_same(f"{name} bytes", *packed)
        packed[0, :, :-4].random_(256)
        for op, out in zip((ours, theirs), decoded := values.new_zeros((2, 1024, 512))):
            op.dequantize(out, packed[0], 512, mantissa, exponent)
        yield is_same(f"{name} values", *decoded)


def integer_bytes(theirs: Any) -> Iterator[bool]:
    values, ops = torch.randn(1024, 512, device=DEVICE).half(), (QuantizerBuilder().load(), theirs)
    for bits in (4, 8):
        for kind in ("Symmetric", "Asymmetric"):
            results = [op.quantize(values, 1024, bits, getattr(op, kind)) for op in ops]
            for name, pair in zip(("codes", "steps"), zip(*results)):
                yield is_same(f"int{bits} {kind} {name}", *pair)


def stock_ops(source: Path) -> list[Any]:
    """Builds stock's two quantizers, without --use_fast_math, which would move the near-ties."""
    if not HAS_GPU:
        return [FPQuantizerBuilder().load(), QuantizerBuilder().load()]
    flags = ["-U__CUDA_NO_HALF_OPERATORS__", "-U__CUDA_NO_HALF_CONVERSIONS__"]
    flags += ["-U__CUDA_NO_HALF2_OPERATORS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    flags += ["-U__CUDA_NO_BFLOAT16_OPERATORS__", "-U__CUDA_NO_BFLOAT162_OPERATORS__"]
    flags += ["-DBF16_AVAILABLE"]
    folders = (source / "csrc" / name for name in ("fp_quantizer", "quantization"))
    return [stock.compile_op(source, sorted(f.glob("*.c*")), flags, "-lcurand") for f in folders]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    stock.add_options(parser)
    arguments = parser.parse_args()
    theirs = stock_ops(arguments.stock) if arguments.stock else []
    if arguments.build_only:
        return 0
    print(describe_machine())
    if theirs:
        same = [*minifloat_bytes(theirs[0]), *integer_bytes(theirs[1])]
        return 0 if all(same) else verdicts.FAILED_STATUS
    [weight] = random_weights(1, *SHAPE, device=DEVICE)
    matmuls = (partial(matmul, weight, *pair) for pair in MATMUL_TARGETS.items())
    return verdicts.exit_status([partial(conversions, weight), *matmuls])


if __name__ == "__main__":
    sys.exit(main())
