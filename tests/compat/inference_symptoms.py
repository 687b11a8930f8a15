"""Symptom checks of the fixes to init_inference() and the hybrid engine."""

import torch
from torch import nn


def injection(folder):
    from ..inference.models import generate, inject, plain_model, tokens

    plain, prompt = plain_model("gpt2"), tokens(1, 4)
    assert torch.equal(*(generate(each, prompt, num_beams=3) for each in (inject(plain), plain)))


def hybrid_engine(folder):
    import deepspeed

    from ..inference.models import generate, plain_model, tokens

    model, prompt = plain_model("llama"), tokens(1, 4)
    expected, optimizer = generate(model, prompt), torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"train_batch_size": 1, "hybrid_engine": {"enabled": True}}
    deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0].eval()
    assert torch.equal(generate(model, prompt), expected)


def inference_options(folder):
    import deepspeed

    saved = nn.Linear(2, 2)
    torch.save(saved.state_dict(), file := str(folder / "weights.pt"))
    listing = {"type": "ds_model", "version": 1.0, "checkpoints": [file]}
    engine = deepspeed.init_inference(nn.Linear(2, 2), dtype=torch.float32, checkpoint=listing)
    assert torch.equal(engine.module.weight.cpu(), saved.weight)


def rope_frequencies(folder):
    import deepspeed

    model, frequencies = nn.Linear(2, 2), 1e4 ** -torch.linspace(0, 1, 8)
    model.register_buffer("inv_freq", frequencies.clone(), persistent=False)
    config = {"train_batch_size": 1, "bf16": {"enabled": True}}
    deepspeed.initialize(model=model, config=config)
    assert model.weight.dtype == torch.bfloat16
    assert torch.equal(model.inv_freq.cpu().float(), frequencies)


def engine_as_model(folder):
    import deepspeed

    assert deepspeed.init_inference(nn.Linear(2, 3), dtype=torch.float32).out_features == 3


def weight_quantization(folder):
    from deepspeed.inference.quantization.quantization import _init_group_wise_weight_quantization

    from ..inference.models import inject, plain_model

    forms = {"mlp": {"num_bits": 8, "group_size": 2, "group_dim": 1, "symmetric": False}}
    ours = inject(plain_model("llama"), torch.float16).module
    _init_group_wise_weight_quantization(ours, {"weight_quantization": {"post_init_quant": forms}})
    assert type(ours.model.layers[0].mlp.up_proj).__name__ == "QuantizedLinear"


NEED_TRANSFORMERS = ("injection", "hybrid-engine", "weight-quantization")
CHECKS = (
    *(injection, hybrid_engine, inference_options, rope_frequencies),
    *(engine_as_model, weight_quantization),
)
