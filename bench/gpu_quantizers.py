"""FP8 weights on a GPU, against the copy bandwidth and bfloat16, and stock's bytes against ours.

With no GPU it rehearses on the CPU at a fraction of the size, against itself, and judges nothing.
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

from .gpu_optimizers import DEVICE, HAS_GPU, REPEATS, stock_op, to_the_end
from .quantizers import CONFIG, quantized_layer, random_weights, require_close
from .race import race, speedup

# Far larger than any GPU's cache, and long enough to hide Python's share.
SHAPE = (28672, 8192) if HAS_GPU else (256, 512)
FORMATS = ((2, 1), (3, 2), (4, 3), (5, 2), (4, 7))


def judge(name: str, ours: Callable[[], object], peer: Callable[[], object], target: float) -> bool:
    turns = {"ours": to_the_end(ours), "peer": to_the_end(peer)}
    race(turns, 1)
    times = race(turns)
    ratio = speedup(times, "ours", "peer")
    print(
        f"{name:28}{median(times['ours']) / REPEATS * 1e3:7.3f} ms  {ratio:.2f}x (target {target})",
        ("met" if ratio >= target else "MISSED") if HAS_GPU else "rehearsal",
        sep="  ",
        flush=True,
    )
    return ratio >= target or not HAS_GPU


@torch.no_grad()
def speed() -> Iterator[bool]:
    [weight], quantizer = random_weights(1, *SHAPE, device=DEVICE), FP_Quantize(CONFIG)
    packed = quantizer.quantize(weight)
    require_close(quantizer.dequantize(packed), weight)
    source, destination = torch.ones(2, (weight.nbytes + packed.nbytes) // 8, device=DEVICE)
    copy = partial(destination.copy_, source)
    yield judge("quantize, to a copy", partial(quantizer.quantize, weight), copy, 0.7)
    yield judge("dequantize, to a copy", partial(quantizer.dequantize, packed), copy, 0.7)
    layer = quantized_layer(weight)
    for rows, target in ((1, 1.5), (8, 0), (16, 0), (17, 0), (512, 0)):
        x = torch.randn(rows, SHAPE[1], device=DEVICE).bfloat16()
        plain = partial(torch.nn.functional.linear, x, weight)
        require_close(layer(x), plain())
        yield judge(f"batch of {rows}, to bfloat16", partial(layer, x), plain, target)


def is_same(name: str, ours: Tensor, theirs: Tensor) -> bool:
    differing = int((ours != theirs).sum())
    print(f"{name:28}{differing} of {ours.numel()} differ from stock", flush=True)
    return differing == 0


def minifloat_bytes(stock: Any) -> Iterator[bool]:
    [values], ours = random_weights(1, 1024, 512, device=DEVICE), FPQuantizerBuilder().load()
    for exponent, mantissa in FORMATS:
        bits, name = 1 + exponent + mantissa, f"E{exponent}M{mantissa}"
        packed = values.new_zeros((2, 1024, 64 * bits + 4), dtype=torch.uint8)
        for op, out in zip((ours, stock), packed):
            op.quantize(out, values, 512, False, bits, mantissa)
        yield is_same(f"{name} bytes", *packed)
        packed[0, :, :-4].random_(256)
        for op, out in zip((ours, stock), decoded := values.new_zeros((2, 1024, 512))):
            op.dequantize(out, packed[0], 512, mantissa, exponent)
        yield is_same(f"{name} values", *decoded)


def integer_bytes(stock: Any) -> Iterator[bool]:
    values, ops = torch.randn(1024, 512, device=DEVICE).half(), (QuantizerBuilder().load(), stock)
    for bits in (4, 8):
        for kind in ("Symmetric", "Asymmetric"):
            results = [op.quantize(values, 1024, bits, getattr(op, kind)) for op in ops]
            for name, pair in zip(("codes", "steps"), zip(*results)):
                yield is_same(f"int{bits} {kind} {name}", *pair)


def beside_stock(source: Path) -> Iterator[bool]:
    """Stock is built without --use_fast_math, whose rough quotients would move the near-ties."""
    for builder, folder, compare in (
        (FPQuantizerBuilder, "fp_quantizer", minifloat_bytes),
        (QuantizerBuilder, "quantization", integer_bytes),
    ):
        if not HAS_GPU:
            yield from compare(builder().load())
            continue
        files = sorted((source / "csrc" / folder).glob("*.c*"))
        flags = ["-U__CUDA_NO_HALF_OPERATORS__", "-U__CUDA_NO_HALF_CONVERSIONS__"]
        flags += ["-U__CUDA_NO_HALF2_OPERATORS__", "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
        flags += ["-U__CUDA_NO_BFLOAT16_OPERATORS__", "-U__CUDA_NO_BFLOAT162_OPERATORS__"]
        yield from compare(stock_op(source, files, [*flags, "-DBF16_AVAILABLE"], "-lcurand"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stock", type=Path, help="an unpacked DeepSpeed sdist; needs nvcc")
    stock = parser.parse_args().stock
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if HAS_GPU else 'the CPU'}")
    results = list(beside_stock(stock) if stock else speed())
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
