"""Times a prompt through each family of model, injected and in eager transformers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import deepspeed
import torch
import transformers
from _deepwheel.native.matmul import cpu_multiplies, most_rows

from .models import prompt_of
from .race import race, speedup
from .verdicts import report

LENGTHS, ROUNDS = (16, 64, 65, 440, 1000, 1100), 7
# Past the limit of a native call both sides run torch's kernels, and the ratio strays from 1.
NOISE = 0.02

_SIZES = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 4}
_GATED = {**_SIZES, "intermediate_size": 2048, "num_key_value_heads": 4, "head_dim": 64}
_WHISPER = {"d_model": 768, "decoder_layers": 4, "decoder_attention_heads": 12}
SETTINGS: dict[str, dict[str, Any]] = {
    "gpt2": {**_SIZES, "n_positions": 2048},
    **dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "phi3"), _GATED),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _GATED),
    "opt": {**_SIZES, "ffn_dim": 3072},
    "gpt_neo": {**_SIZES, "num_layers": 4, "attention_types": [[["global", "local"], 2]]},
    "gpt_neox": {**_SIZES, "intermediate_size": 3072},
    "gptj": _SIZES,
    "bloom": _SIZES,
    "whisper": {
        **_WHISPER,
        "decoder_ffn_dim": 3072,
        "encoder_layers": 0,
        "max_target_positions": 2048,
        "decoder_start_token_id": 0,
    },
    "bert": {**_SIZES, "max_position_embeddings": 2048},
}


def _prompt(model: Any, length: int) -> Callable[[], object]:
    """Returns a call of the model's stack of layers, without the output head."""
    if model.config.model_type == "whisper":
        sound = torch.ones(1, 100, 768, dtype=model.dtype)
        return partial(model.decoder, prompt_of(length), encoder_hidden_states=sound)
    return partial(model, prompt_of(length))


@torch.no_grad()
def prefill(dtype: torch.dtype) -> bool:
    if not cpu_multiplies(dtype):
        print(f"prefill: this processor has no {dtype} arithmetic, so eager would take minutes")
        return True
    print(f"prefill in {dtype}, times eager's speed at {', '.join(map(str, LENGTHS))} tokens")
    verdicts, limit = [], most_rows(True, dtype, dtype)
    for kind, settings in SETTINGS.items():
        tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
        config = transformers.AutoConfig.for_model(kind, vocab_size=512, **tokens, **settings)
        plain = (
            transformers.AutoModel.from_config(config, attn_implementation="eager").eval().to(dtype)
        )
        ours = deepspeed.init_inference(
            copy.deepcopy(plain), dtype=dtype, kernel_inject=True
        ).module
        ratios = []
        for length in LENGTHS:
            times = race({"ours": _prompt(ours, length), "eager": _prompt(plain, length)}, ROUNDS)
            ratios.append(speedup(times, "ours", "eager"))
        figures = (*(f"{each:5.2f}x" for each in ratios), f"{median(times['ours']) * 1e3:5.0f} ms")
        is_met = all(each >= 1 - NOISE * (n > limit) for each, n in zip(ratios, LENGTHS))
        verdicts.append(report(is_met, f"  {kind:12}", *figures))
    return all(verdicts)


BENCHMARKS: dict[str, Callable[[], bool]] = {
    "prefill": partial(prefill, torch.float32),
    "prefill-bf16": partial(prefill, torch.bfloat16),
}
