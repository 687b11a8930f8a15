"""Times injected models on the CPU against eager transformers, CTranslate2 and memory bandwidth."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from .models import SHAPES, generate, prompt_of, streamed_weights
from .race import NEAR_THE_LIMIT, race, speedup
from .verdicts import report

PROMPT, COUNT, ROUNDS = 4, 32, 9
SETTLE = 0.25  # CTranslate2's threads spin for up to 0.2 s after its turn.


def in_ctranslate2(model: Any, beams: int) -> Callable[[], list[int]]:
    import ctranslate2
    from ctranslate2.converters import transformers as loaders

    loader = loaders.LlamaLoader if model.config.model_type == "llama" else loaders.GPT2Loader
    spec = loader().get_model_spec(copy.deepcopy(model))  # The loader modifies it.
    words = [*map(str, range(model.config.vocab_size))]
    spec.register_vocabulary(words)
    spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = words[0]
    spec.config.layer_norm_epsilon = getattr(model.config, "rms_norm_eps", None)
    spec.validate()
    spec.optimize("float32")
    with tempfile.TemporaryDirectory() as folder:
        spec.save(folder)
        generator = ctranslate2.Generator(folder, intra_threads=torch.get_num_threads())
    prompt = [words[token] for token in prompt_of(PROMPT)[0]]
    options = {"min_length": COUNT, "max_length": COUNT, "include_prompt_in_result": False}
    run = partial(generator.generate_batch, [prompt], beam_size=beams, **options)
    return lambda: run()[0].sequences_ids[0]


def decode(name: str, target: float | None = None, share: float = 0) -> bool:
    shape = SHAPES[name]
    plain = shape.model()
    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(generate, model := shape.injected(plain), PROMPT, COUNT, shape.beams),
        "eager": partial(generate, plain, PROMPT, COUNT, shape.beams),
        "CTranslate2": in_ctranslate2(plain, shape.beams),
    }
    ours, eager, peer = (each() for each in contenders.values())
    if ours != eager or (peer != eager and shape.beams == 1):  # Its beam search has other rules.
        raise SystemExit(f"The tokens differ, so the times mean nothing: {ours}, {eager}, {peer}")

    weights = torch.ones(sum(each.nbytes for each in streamed_weights(model)) // 4)
    contenders["limit"] = lambda: [weights.sum() for _ in range(COUNT)]
    times = race(contenders, ROUNDS, SETTLE)
    ratios = {who: speedup(times, "ours", who) for who in contenders}
    bandwidth = weights.nbytes * COUNT / median(times["limit"]) / 1e9
    is_ahead = ratios["CTranslate2"] >= 1 and ratios["eager"] >= (target or 1)
    return report(
        ratios["limit"] >= (share if is_ahead else NEAR_THE_LIMIT),
        f"decode-{name:9}{median(times['ours']) / COUNT * 1e3:6.1f} ms/token",
        f"{ratios['eager']:.2f}x eager" + (f" (target {target})" if target else ""),
        f"{ratios['CTranslate2']:.2f}x CTranslate2",
        f"{ratios['limit']:.0%} of {bandwidth:.0f} GB/s"
        + (f" (target {share:.0%})" if share else ""),
    )


def thin(beams: int, target: float) -> bool:
    """Times a model of 30 layers with next to no weights, whose time is all the host's."""
    plain = SHAPES["thin"].model()
    models = {"ours": SHAPES["thin"].injected(plain), "eager": plain}
    turns = {who: partial(generate, each, PROMPT, COUNT, beams) for who, each in models.items()}
    if turns["ours"]() != turns["eager"]():
        raise SystemExit("The tokens differ, so the times mean nothing.")
    ratio = speedup(times := race(turns), "ours", "eager")
    return report(
        ratio >= target,
        f"decode-thin, {beams} beams{median(times['ours']) / COUNT * 1e3:6.2f} ms/token",
        f"{ratio:.2f}x eager (target {target})",
    )


@torch.no_grad()
def long_cache() -> bool:
    """Times decoding with a growing KV cache. The time may grow as fast as the bytes read do."""
    shape, lengths, steps = SHAPES["gpt2"], (64, 512, 2048, 4096), 8
    model = shape.injected(shape.model(positions=5000))

    def stepper(length: int) -> Callable[[], None]:
        result = model.transformer(prompt_of(length), use_cache=True)
        cache = result["cache" if "cache" in result else "past_key_values"]

        def run() -> None:
            for _ in range(steps):
                model(prompt_of(1), past_key_values=cache, use_cache=True)

        return run

    times = race({str(length): stepper(length) for length in lengths}, ROUNDS)
    weights = sum(each.numel() for each in streamed_weights(model))
    values = {length: weights + 2 * shape.layers * shape.width * length for length in lengths}
    outcomes = []
    for length in lengths:
        growth, allowed = (
            speedup(times, str(lengths[0]), str(length)),
            values[length] / values[lengths[0]],
        )
        figures = (
            f"cache of {length:4}{median(times[str(length)]) / steps * 1e3:6.1f} ms/token",
            f"{growth:.2f}x the time for {allowed:.2f}x the bytes",
        )
        outcomes.append(report(growth * NEAR_THE_LIMIT <= allowed, *figures))
    return all(outcomes)


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "decode-gpt2": partial(decode, "gpt2", 2.4),
    **{f"decode-{name}": partial(decode, name, share=0.8) for name in ("xtts", "indextts")},
    "decode-135m": partial(decode, "135m"),
    "decode-thin": partial(thin, 1, 6.0),
    "decode-thin-beams": partial(thin, 3, 3.3),
    "long-cache": long_cache,
}
