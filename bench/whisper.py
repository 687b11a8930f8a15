"""Times the real Whisper's decoder against eager transformers and CTranslate2, all in float32."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import deepspeed
import torch
import transformers

from .inference import ROUNDS, SETTLE
from .race import race, speedup
from .verdicts import report

COUNT = 64
START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


def _in_ctranslate2(
    name: str, features: torch.Tensor, start: list[int], suppressed: list[int]
) -> Callable[[], list[int]]:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(
            folder, quantization="float32", force=True
        )
        model = ctranslate2.models.Whisper(folder, intra_threads=torch.get_num_threads())
    encoded = model.encode(ctranslate2.StorageView.from_array(features.numpy()))
    # It takes half of max_length for the new tokens.
    options = {"max_length": 2 * COUNT, "suppress_blank": False, "suppress_tokens": suppressed}
    return lambda: model.generate(encoded, [start], beam_size=1, **options)[0].sequences_ids[0]


@torch.no_grad()
def decode(size: str) -> bool:
    """The encoder runs once beforehand, and each turn decodes its output."""
    name = f"openai/whisper-{size}"
    plain: Any = transformers.WhisperForConditionalGeneration.from_pretrained(name).float()
    start = transformers.AutoTokenizer.from_pretrained(name).convert_tokens_to_ids(START)
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    encoded, end = plain.get_encoder()(features), plain.config.eos_token_id
    ours = deepspeed.init_inference(copy.deepcopy(plain), dtype=torch.float32, kernel_inject=True)
    suppressed = [*plain.generation_config.suppress_tokens, end]
    config = transformers.GenerationConfig(max_new_tokens=COUNT, suppress_tokens=suppressed)

    def transcribe(model: Any) -> list[int]:
        model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start[0])
        inputs = {"encoder_outputs": encoded, "decoder_input_ids": torch.tensor([start])}
        tokens = transformers.GenerationMixin.generate(model, generation_config=config, **inputs)
        return list(tokens[0, len(start) :].tolist())

    contenders: dict[str, Callable[[], object]] = {
        "ours": partial(transcribe, ours.module),
        "eager": partial(transcribe, plain),
        "CTranslate2": _in_ctranslate2(name, features, start, suppressed),
    }
    own, eager, peer = (each() for each in contenders.values())
    if not own == eager == peer:
        raise SystemExit(f"The tokens differ, so the times mean nothing: {own}, {eager}, {peer}")
    times = race(contenders, ROUNDS, SETTLE)
    ratios = {who: speedup(times, "ours", who) for who in ("eager", "CTranslate2")}
    return report(
        min(ratios.values()) >= 1,
        f"whisper-{size:9}{median(times['ours']) / COUNT * 1e3:6.1f} ms/token",
        *(f"{ratio:.2f}x {who}" for who, ratio in ratios.items()),
    )


BENCHMARKS: dict[str, Callable[[], bool]] = {
    f"whisper-{size}": partial(decode, size) for size in ("tiny", "base", "small")
}
