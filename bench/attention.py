"""Times Evoformer and block-sparse attention against torch's fused attention."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
from _deepwheel import ops
from _deepwheel.tiled.layouts import Layout
from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .layers import require_close
from .race import race, speedup
from .training import memory_status
from .verdicts import report

Attention = Callable[..., Tensor]

HEADS, ROUNDS, MOST_MEMORY = 8, 5, 0.25
DTYPES = (torch.float32, torch.bfloat16)


def _run(attend: Attention, tensors: Sequence[Tensor], trains: bool) -> Tensor:
    with torch.set_grad_enabled(trains):
        result = attend(*tensors)
    if trains:
        torch.autograd.grad(result, [each for each in tensors if each.requires_grad], result)
    return result.detach()


def _race(
    name: str, ours: Attention, peer: Attention, tensors: Sequence[Tensor], target: float
) -> bool:
    figures, is_met = [], True
    for label, trains in (("forward", False), ("with backward", True)):
        turns = {
            who: partial(_run, each, tensors, trains)
            for who, each in (("ours", ours), ("torch", peer))
        }
        times = race(turns, ROUNDS)
        is_met &= (ratio := speedup(times, "ours", "torch")) >= target
        figures.append(f"{label} {median(times['ours']) * 1e3:.0f} ms, {ratio:.2f}x torch")
    return report(is_met, f"{name} {tensors[0].dtype}", *figures, f"(target {target})")


def _evoformer(q: Tensor, k: Tensor, v: Tensor, *biases: Tensor) -> Tensor:
    return DS4Sci_EvoformerAttention(q, k, v, [*biases])  # type: ignore[no-any-return]


def _with_summed_biases(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, pair: Tensor) -> Tensor:
    # Only four dimensions get the fused kernel.
    q, k, v = (each[0].transpose(1, 2) for each in (q, k, v))
    return scaled_dot_product_attention(q, k, v, (mask + pair)[0]).transpose(1, 2)[None]


def _evoformer_inputs(dtype: torch.dtype, length: int = 256) -> list[Tensor]:
    q, k, v = (torch.randn(1, length, length, HEADS, 32, dtype=dtype) for _ in range(3))
    mask = -1e9 * (torch.rand(1, length, 1, 1, length) < 0.1).to(dtype)
    pair = torch.randn(1, 1, HEADS, length, length, dtype=dtype)
    return [*(each.requires_grad_() for each in (q, k, v)), mask, pair.requires_grad_()]


def evoformer_speed(dtype: torch.dtype) -> bool:
    tensors = _evoformer_inputs(dtype)
    require_close(*(_run(each, tensors, False) for each in (_evoformer, _with_summed_biases)))
    return _race("evoformer", _evoformer, _with_summed_biases, tensors, 1)


def _peak(attend: Attention, trains: bool) -> int:
    _run(attend, _evoformer_inputs(torch.float32, 32), trains)  # for the imports
    tensors = _evoformer_inputs(torch.float32)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_status("VmRSS")
    _run(attend, tensors, trains)
    return memory_status("VmHWM") - before


def evoformer_memory() -> bool:
    figures, is_met = [], True
    for label, trains in (("forward", False), ("with backward", True)):
        peaks = []
        for attend in (_evoformer, _with_summed_biases):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(process.submit(_peak, attend, trains).result())
        is_met &= (share := peaks[0] / peaks[1]) <= MOST_MEMORY
        figures.append(f"{label} {peaks[0] / 1e6:.0f} MB, {share:.0%} of torch's")
    return report(is_met, "evoformer-memory", *figures, f"(target {MOST_MEMORY:.0%})")


def sparse_speed(block: int, dtype: torch.dtype) -> bool:
    """A tenth of the blocks are set at random, which is the slowest kind of layout."""
    is_set = torch.rand(HEADS, 4096 // block, 4096 // block) < 0.1
    is_set[:, :, 0] |= ~is_set.any(-1)
    tensors = [torch.randn(1, HEADS, 4096, 64, dtype=dtype).requires_grad_() for _ in range(3)]
    ours = partial(ops.load("sparse_attn").attention, Layout(is_set, block), biases=[])
    mask = is_set.repeat_interleave(block, 1).repeat_interleave(block, 2)[None]
    masked = partial(scaled_dot_product_attention, attn_mask=mask)
    require_close(_run(ours, tensors, False), _run(masked, tensors, False))
    return _race(f"sparse, blocks of {block}", ours, scaled_dot_product_attention, tensors, 2)


def _in_each_type(benchmark: Callable[[torch.dtype], bool]) -> bool:
    return all([*map(benchmark, DTYPES)])


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "evoformer": partial(_in_each_type, evoformer_speed),
    "evoformer-memory": evoformer_memory,
    **{f"sparse-{n}": partial(_in_each_type, partial(sparse_speed, n)) for n in (16, 64)},
}
