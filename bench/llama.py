"""Races generate() against llama.cpp, with weights of 16, 8 and 4 bits, and plots the result."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from . import llama_peer
from .models import SHAPES, WEIGHTS, streamed_weights
from .quantizers import for_each
from .race import NEAR_THE_LIMIT, Times, speedup
from .verdicts import report

ROUNDS = 5
PLOTS = Path(__file__).parent.parent / "build"
THEIR_TYPES = {16: "F16", 8: "Q8_0", 4: "Q4_0"}


class Work(NamedTuple):
    sequences: int
    length: int  # of the prompt
    steps: int
    target: float
    bits: tuple[int, ...] = (16, 8, 4)  # for which the target holds


WORKS = {
    "decode": Work(1, 1, 64, 1.1),
    "batch of 3": Work(3, 1, 24, 1.0),
    "batch of 16": Work(16, 1, 12, 1.0),
    "prompt": Work(1, 512, 1, 1.0, (8, 4)),
}


class Result(NamedTuple):
    work: str
    label: str
    ours: float  # tokens a second
    theirs: float
    is_met: bool


def _generate(model: Any, work: Work) -> None:
    prompt = torch.arange(work.sequences * work.length).view(work.sequences, -1) + 100
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    if (
        model.generate(prompt, max_new_tokens=work.steps, **options).shape[1]
        < work.length + work.steps
    ):
        raise SystemExit("generate() stopped early, so the times mean nothing.")


def _seconds(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def _race(name: str, bits: int, model: Any, peer: Callable[..., float]) -> Iterator[Result]:
    memory = torch.ones(sum(each.nbytes for each in streamed_weights(model)) // 4)
    for title, work in WORKS.items():
        turns: dict[str, Callable[[], float]] = {
            "ours": partial(_seconds, partial(_generate, model, work)),
            "theirs": partial(peer, *work[:3]),
            "limit": partial(_seconds, for_each(torch.sum, [memory] * work.steps)),
        }
        rounds = [[turn() for turn in turns.values()] for _ in range(ROUNDS + 1)][1:]
        times: Times = dict(zip(turns, map(list, zip(*rounds))))
        ratio, share = (speedup(times, "ours", who) for who in ("theirs", "limit"))
        count = work.sequences * work.length * work.steps
        ours, theirs = (count / median(times[who]) for who in ("ours", "theirs"))
        bandwidth = memory.nbytes * work.steps / median(times["limit"]) / 1e9
        is_judged = bits in work.bits
        is_met = report(
            ratio >= work.target or share >= NEAR_THE_LIMIT or not is_judged,
            f"{name} {bits:2} bits, {title:12}{ours:7.1f} tokens/s",
            f"{ratio:.2f}x llama.cpp" + (f" (target {work.target})" if is_judged else ""),
            f"{share:.0%} of {bandwidth:.0f} GB/s" if work.length == 1 else "",
        )
        yield Result(title, f"{name}\n{bits} bits", ours, theirs, is_met)


def _plot(results: list[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    figure.suptitle(title)
    for work, axes in zip(WORKS, figure.subplots(2, 2).flat):
        shown = [each for each in results if each.work == work]
        speeds = {"deepwheel": [x.ours for x in shown], "llama.cpp": [x.theirs for x in shown]}
        for shift, color, (who, heights) in zip((-0.2, 0.2), ("C0", "0.7"), speeds.items()):
            places = [index + shift for index in range(len(shown))]
            axes.bar_label(axes.bar(places, heights, 0.4, color=color, label=who), fmt="%.0f")
        axes.set_xticks(range(len(shown)), [each.label for each in shown])
        axes.set(title=work.capitalize(), ylabel="Tokens a second")
        axes.margins(y=0.1)
    figure.axes[0].legend()
    figure.savefig(path)
    print(f"The plot is in {path}")


@torch.no_grad()
def against_llama_cpp(only_avx2: bool) -> bool:
    if only_avx2:  # The library reads it at its first call.
        os.environ["DEEPWHEEL_ISA"] = "avx2"
    peer, threads = llama_peer.installed(only_avx2), torch.get_num_threads()
    results: list[Result] = []
    for name in ("135m", "500m"):
        with tempfile.TemporaryDirectory() as folder:
            llama_peer.save_as_gguf(plain := SHAPES[name].model(), path := Path(folder, "model"))
            for bits, kind in THEIR_TYPES.items():
                model = SHAPES[name].injected(plain, **WEIGHTS[bits])
                with llama_peer.serving(peer, path, kind, threads) as seconds:
                    results += _race(name, bits, model, seconds)
    title = f"Llama shapes on {threads} threads" + (", both held to AVX2" if only_avx2 else "")
    _plot(results, title, PLOTS / f"llama-cpp{'-avx2' if only_avx2 else ''}.png")
    return all(each.is_met for each in results)


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "llama-cpp": partial(against_llama_cpp, only_avx2=False),
    "llama-cpp-avx2": partial(against_llama_cpp, only_avx2=True),
}
