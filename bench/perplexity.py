"""Measures what 8 and 4 bits cost real models in perplexity, beside llama.cpp's rounding Q4_0."""

from __future__ import annotations

import copy
import math
import re
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from typing import Any

import deepspeed
import torch
import transformers
from torch import Tensor

from .models import WEIGHTS
from .verdicts import report

MODELS = {"gpt2": "openai-community/gpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
WINDOWS, LENGTH = 16, 512
MOST_RISE = 0.005  # with 8 bits


def text() -> str:
    """Returns a part of the King James Bible of 1611, with no verse numbers."""
    if not shutil.which("bible"):
        raise SystemExit("The text comes from Debian's package bible-kjv. Install that.")
    printed = subprocess.check_output(["bible", "-f", "1Sam1:1-1Sam20:1"], text=True)
    return " ".join(re.sub(r"(?m)^\S+", "", printed).split())


def perplexity(model: Any, windows: Tensor) -> float:
    loss = torch.nn.functional.cross_entropy
    losses = [loss(model(each[None]).logits[0, :-1].float(), each[1:]) for each in windows]
    return math.exp(torch.stack(losses).mean())


def in_q4_0(model: Any) -> Any:
    """Returns a float copy with the layers' matrices rounded by gguf. Its head stays exact."""
    import gguf

    twin, kind = copy.deepcopy(model), gguf.GGMLQuantizationType.Q4_0
    for module in twin.base_model.modules():
        if type(module).__name__ in ("Linear", "Conv1D"):
            rows = module.weight if isinstance(module, torch.nn.Linear) else module.weight.t()
            codes = gguf.quantize(rows.detach().contiguous().numpy(), kind)
            rows.copy_(torch.from_numpy(gguf.dequantize(codes, kind)))
    return twin


@torch.no_grad()
def compare(name: str) -> bool:
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name]).float().eval()
    tokens = transformers.AutoTokenizer.from_pretrained(MODELS[name]).encode(text(), verbose=False)
    windows = torch.tensor(tokens[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
    exact, theirs = perplexity(plain, windows), perplexity(in_q4_0(plain), windows)
    inject = partial(deepspeed.init_inference, replace_with_kernel_inject=True)
    eight, four = (perplexity(inject(copy.deepcopy(plain), **WEIGHTS[x]), windows) for x in (8, 4))
    return report(
        eight <= exact * (1 + MOST_RISE) and four <= theirs,
        f"perplexity-{name:7}float32 {exact:.3f}",
        f"8 bits {eight:.3f} ({eight / exact - 1:+.2%}, target {MOST_RISE:.1%})",
        f"4 bits {four:.3f} (target: Q4_0's {theirs:.3f})",
    )


BENCHMARKS: dict[str, Callable[[], bool]] = {
    f"perplexity-{name}": partial(compare, name) for name in MODELS
}
