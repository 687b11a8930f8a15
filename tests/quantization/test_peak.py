"""The peak memory of a whole process that loads a model, trains it, saves it and opens it again."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from deepspeed.linear import Init, LoRAConfig, QuantizationConfig

from ..support.processes import in_fresh_process


def status(name):
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])


def save_llama(folder, width, layers):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, vocab_size=64)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    for each in model.to_empty(device="cpu").parameters():
        each.data.copy_(0.02 * torch.randn(each.shape[-1]))
    model.save_pretrained(folder)
    return 2 * model.num_parameters()


def whole_job(folder):
    def opened(path):
        with Init(LoRAConfig(4), QuantizationConfig(q_bits=4, group_size=64)):
            return transformers.LlamaForCausalLM.from_pretrained(path, use_cache=False)

    model, tokens = opened(folder), torch.arange(48)[None]
    model.gradient_checkpointing_enable()
    model.train()(tokens, labels=tokens).loss.backward()
    model.save_pretrained(folder / "tuned")
    del model
    opened(folder / "tuned")


def peak_of(folder):
    from _deepwheel.compat.linear import saving

    saving.PART_BYTES = 1 << 25  # in proportion to this small model
    whole_job(folder / "tiny")  # for the imports
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle = status("VmRSS")
    whole_job(folder / "large")
    return status("VmHWM") - idle


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif(transformers.__version__ < "5", reason="it reads all the floats first")
def test_the_floats_are_never_all_in_memory(tmp_path):
    save_llama(tmp_path / "tiny", 64, 1)
    float_bytes = save_llama(tmp_path / "large", 1024, 24)
    assert 0.25 * float_bytes < in_fresh_process(peak_of, tmp_path) < 0.7 * float_bytes
