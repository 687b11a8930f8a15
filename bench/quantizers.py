"""Times FP8 weights against plain torch, on enough weights to overflow the last-level cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from deepspeed.linear import OptimizedLinear, QuantizationConfig
from deepspeed.ops.fp_quantizer import FP_Quantize
from torch import Tensor

from .race import NEAR_THE_LIMIT, race, speedup
from .verdicts import report

WIDTH, COUNT, ROUNDS = 4096, 12, 9
CONFIG = QuantizationConfig()


def random_weights(count: int, *shape: int, device: str = "cpu") -> list[Tensor]:
    first = (torch.randn(shape, device=device) / 50).bfloat16()
    return [first.roll(index) for index in range(count)]


def require_close(actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected).norm() / expected.float().norm()
    if not error < 0.04:
        raise SystemExit(f"The results differ by {error:.2g}, so the times mean nothing.")


def quantized_layer(weight: Tensor) -> Any:
    layer = OptimizedLinear(*weight.shape[::-1], quantization_config=CONFIG, device="meta")
    layer.load_state_dict({"weight": weight})
    return layer


def for_each(function: Callable[[Any], object], items: Sequence[Any]) -> Callable[[], None]:
    def run() -> None:
        for item in items:
            function(item)

    return run


def torch_quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.float().view(-1, CONFIG.group_size)
    scales = groups.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    return (groups / scales).to(torch.float8_e4m3fn), scales


def torch_dequantize(packed: tuple[Tensor, Tensor]) -> Tensor:
    return (packed[0].float() * packed[1]).bfloat16()


def judge(
    name: str,
    ours: Callable[[], object],
    peer: Callable[[], object],
    moved: list[Tensor],
    target: float,
) -> bool:
    """Times both, and says if ours meets the target. `moved` is what a turn reads or writes."""
    memory = torch.ones(sum(each.nbytes for each in moved) // 4)
    ours(), peer()
    times = race({"ours": ours, "torch": peer, "limit": memory.sum}, ROUNDS)
    ratio, share = (speedup(times, "ours", who) for who in ("torch", "limit"))
    bandwidth = memory.nbytes / median(times["limit"]) / 1e9
    return report(
        ratio >= target or share >= NEAR_THE_LIMIT,
        f"{name:16}{median(times['ours']) * 1e3:7.1f} ms",
        f"{ratio:.2f}x torch" + (f" (target {target})" if target else ""),
        f"{share:.0%} of {bandwidth:.0f} GB/s",
    )


def convert(name: str, target: float) -> bool:
    quantizer, weights = FP_Quantize(CONFIG), random_weights(COUNT, WIDTH, WIDTH)
    ours, theirs = [*map(quantizer.quantize, weights)], [*map(torch_quantize, weights)]
    require_close(quantizer.dequantize(ours[0]), weights[0])
    if name == "fp8-quantize":
        turns = for_each(quantizer.quantize, weights), for_each(torch_quantize, weights)
    else:
        turns = for_each(quantizer.dequantize, ours), for_each(torch_dequantize, theirs)
    return judge(name, *turns, [*weights, *ours], target)


@torch.no_grad()
def linear(rows: int, target: float) -> bool:
    # A large batch is compute-bound, so it does not matter if the weights stay in the cache.
    count = COUNT if rows < 100 else 2
    weights, x = random_weights(count, WIDTH, WIDTH), torch.randn(rows, WIDTH).bfloat16()
    layers, plain = [*map(quantized_layer, weights)], partial(torch.nn.functional.linear, x)
    require_close(layers[0](x), plain(weights[0]))
    turns = for_each(lambda layer: layer(x), layers), for_each(plain, weights)
    return judge(f"fp8-linear-b{rows}", *turns, [each.weight for each in layers], target)


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "fp8-quantize": partial(convert, "fp8-quantize", 25),
    "fp8-dequantize": partial(convert, "fp8-dequantize", 15),
    "fp8-linear-b1": partial(linear, 1, 1.8),
    "fp8-linear-b8": partial(linear, 8, 1.0),
    "fp8-linear-b512": partial(linear, 512, 0.87),  # at most 15% more time
}
