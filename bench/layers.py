"""Times the BERT training layer and the fused element-wise ops against eager torch.

`dev.py bench` runs BENCHMARKS on the CPU. As a program, this file times them on the GPU, and with
no GPU it rehearses for one round and applies no target.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch
from _deepwheel import ops
from _deepwheel.native.abi import Function
from _deepwheel.native.backward import backward_rows
from _deepwheel.native.matmul import cpu_multiplies
from _deepwheel.native.rowwise import Dropout, Term, map_rows
from deepspeed.ops.transformer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from torch import Tensor
from torch.nn import functional

from . import verdicts
from .gpu_timing import DEVICE, HAS_GPU, describe_machine, race_kernels, synchronized
from .race import race, speedup

BATCH, LENGTH, WIDTH, HEADS = 8, 128, 768, 12  # BERT-base
TARGET = 1
Turn = Callable[[], Any]


def judge(name: str, ours: Turn, peer: Turn, rounds: int, is_rehearsal: bool) -> bool:
    """Times both, and says if ours meets the target. On a GPU that is by their kernel times."""
    turns = {"ours": synchronized(ours), "torch": synchronized(peer)}
    rounds = 1 if is_rehearsal else rounds
    race(turns, min(2, rounds - 1))
    times, notes = race(turns, rounds), []
    if HAS_GPU:
        notes.append(f"[with Python: {speedup(times, 'ours', 'torch'):.2f}x]")
        times, is_exact = race_kernels({"ours": ours, "torch": peer}, rounds)
        notes += [] if is_exact else ["[the GPU waited for Python, so these are upper bounds]"]
    ratio = speedup(times, "ours", "torch")
    print(
        f"{name:38}{median(times['ours']) * 1e3:9.3f} ms",
        f"{ratio:.2f}x torch (target {TARGET})",
        verdicts.word(ratio >= TARGET, is_rehearsal),
        *notes,
        sep="  ",
        flush=True,
    )
    return ratio >= TARGET or is_rehearsal


def require_close(actual: Tensor, expected: Tensor) -> None:
    if not (error := (actual.float() - expected).norm() / expected.float().norm()) < 0.02:
        raise SystemExit(f"The results differ by {error:.2g}, so the times mean nothing.")


def gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def eager(layer: Any, x: Tensor, mask: Tensor) -> Tensor:
    """Computes the post-norm layer in eager torch, with torch's fused attention."""
    ratio = layer.config.hidden_dropout_ratio * layer.training
    qkv = functional.linear(x, layer.attn_qkvw, layer.attn_qkvb)
    query, key, value = qkv.view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
    context = functional.scaled_dot_product_attention(query, key, value, mask, ratio)
    change = functional.linear(context.transpose(1, 2).flatten(2), layer.attn_ow, layer.attn_ob)
    x = x + functional.dropout(change, ratio)
    x = functional.layer_norm(x, (WIDTH,), layer.attn_nw, layer.attn_nb, 1e-12)
    inner = gelu(functional.linear(x, layer.inter_w, layer.inter_b))
    x = x + functional.dropout(functional.linear(inner, layer.output_w, layer.output_b), ratio)
    return functional.layer_norm(x, (WIDTH,), layer.norm_w, layer.norm_b, 1e-12)


def bert(dtype: torch.dtype, ratio: float, is_rehearsal: bool = False) -> bool:
    sizes = (BATCH, WIDTH, 4 * WIDTH, HEADS, ratio, ratio, 12, 0.02)
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its config.
        layer = DeepSpeedTransformerLayer(DeepSpeedTransformerConfig(*sizes, pre_layer_norm=False))
    x, gradient = torch.randn(2, BATCH, LENGTH, WIDTH).to(DEVICE, dtype)
    mask, wanted = x.new_zeros(BATCH, 1, 1, LENGTH), [x.requires_grad_(), *layer.parameters()]
    require_close(layer.to(DEVICE, dtype).eval()(x, mask), eager(layer, x, mask))
    layer.train()
    return judge(
        f"bert {str(dtype)[6:]}, dropout {ratio}",
        lambda: torch.autograd.grad(layer(x, mask), wanted, gradient),
        lambda: torch.autograd.grad(eager(layer, x, mask), wanted, gradient),
        rounds=21 if x.is_cuda or cpu_multiplies(dtype) else 1,  # Eager can take a minute.
        is_rehearsal=is_rehearsal,
    )


def _gradient_of(function: Callable[..., Tensor], gradient: Tensor, *given: Tensor) -> Turn:
    inputs = [each.detach().requires_grad_() for each in given]
    result = function(*inputs)
    return lambda: torch.autograd.grad(result, inputs, gradient, retain_graph=True)[0]


def fused_pairs(dtype: torch.dtype) -> Iterator[tuple[str, Turn, Turn]]:
    """Yields each op's name, our call and torch's. Their results agree, but for dropout."""

    def random(count: int, *shape: int) -> Tensor:
        return torch.randn(count, *shape).to(DEVICE, dtype)

    core, spatial, drop = (
        ops.load("inference_core_ops"),
        ops.load("spatial_inference"),
        Dropout(0.1),
    )
    (x, y, out, total), (gain, shift) = random(4, 4096, WIDTH).unbind(), random(2, WIDTH)
    x, y, out, total = (each.clone() for each in (x, y, out, total))
    wide, (wide_bias,) = random(1024, 4 * WIDTH), random(1, 4 * WIDTH)
    half, scores = random(1024, 2 * WIDTH), random(BATCH * HEADS * LENGTH, LENGTH)
    shares = scores.softmax(-1)

    def norm(values: Tensor, gain: Tensor = gain, shift: Tensor = shift) -> Tensor:
        return functional.layer_norm(values, (WIDTH,), gain, shift, 1e-5)

    def rms(values: Tensor) -> Tensor:
        return functional.rms_norm(values, (WIDTH,), gain, 1e-5)

    def gated() -> Tensor:
        both = wide + wide_bias
        return torch.mul(functional.silu(both[:, ::2]), both[:, 1::2])

    yield (
        "bias, GELU",
        lambda: map_rows([Term("", wide), Term("", wide_bias)], Function.GELU_TANH),
        lambda: gelu(wide + wide_bias),
    )
    yield (
        "bias, dropout, residual",
        lambda: map_rows([Term("", x), Term("", shift)], shift=[Term("", y)], dropout=drop),
        lambda: functional.dropout(x + shift, 0.1) + y,
    )
    yield (
        "residual, layer norm",
        lambda: core.post_layer_norm(out, x, y, gain, shift, 1e-5) or out,
        lambda: norm(x + y),
    )
    yield (
        "residual, RMS norm",
        lambda: core.rms_pre_norm(out, total, x, y, gain, 1e-5) or out,
        lambda: rms(x + y),
    )
    yield "bias, gated SiLU", lambda: core.gated_activation(half, wide, wide_bias, 5) or half, gated
    image, other = (each.view(4, 32, 32, WIDTH).permute(0, 3, 1, 2) for each in (x, y))
    yield (
        "image: bias, residual",
        lambda: spatial.nhwc_bias_add_add(image, shift, other),
        lambda: image + shift.view(-1, 1, 1) + other,
    )
    yield (
        "back: bias, GELU",
        lambda: backward_rows(wide, Function.GELU_TANH, wide, bias=wide_bias)[0],
        _gradient_of(lambda a, b: gelu(a + b), wide, wide, wide_bias),
    )
    yield (
        "back: bias, dropout",
        lambda: backward_rows(y, dropout=drop)[0],
        _gradient_of(lambda a, b: functional.dropout(a + b, 0.1), y, x, shift),
    )
    through_norm = _gradient_of(norm, y, x, gain, shift)
    yield (
        "back: layer norm, residual",
        lambda: backward_rows(y, Function.LAYER_NORM, x, gain=gain, carried=total, eps=1e-5)[0],
        lambda: through_norm().add_(total),
    )
    yield (
        "back: softmax, dropout",
        lambda: backward_rows(scores, Function.SOFTMAX, shares, dropout=drop)[0],
        _gradient_of(lambda a: functional.dropout(a.softmax(-1), 0.1), scores, scores),
    )


def fused(dtype: torch.dtype, is_rehearsal: bool = False) -> bool:
    met = []
    for name, ours, peer in fused_pairs(dtype):
        if "dropout" not in name:
            require_close(ours(), peer())
        met.append(judge(f"{name} ({str(dtype)[6:]})", ours, peer, 51, is_rehearsal))
    return all(met)


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "bert-fp32": partial(bert, torch.float32, 0.1),
    "bert-no-dropout": partial(bert, torch.float32, 0.0),
    "bert-bf16": partial(bert, torch.bfloat16, 0.1),
    "fused-fp32": partial(fused, torch.float32),
    "fused-bf16": partial(fused, torch.bfloat16),
}


def main() -> int:
    print(describe_machine())
    if HAS_GPU:
        return verdicts.exit_status(BENCHMARKS.values())
    return verdicts.exit_status(
        [
            partial(bert, torch.float32, 0.1, is_rehearsal=True),
            partial(fused, torch.float32, is_rehearsal=True),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
