"""Symptom checks of the fixes to init_inference(), the hybrid engine and DeepSpeed's layers."""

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


@torch.no_grad()
def layer_cache(folder):
    from deepspeed.model_implementations import DeepSpeedTransformerInference
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig

    config = DeepSpeedInferenceConfig(16, 64, heads=2, dtype=torch.float32, return_tuple=False)
    layer = DeepSpeedTransformerInference(config)
    for weight in layer.parameters():
        weight.normal_(std=0.3)

    def step(new, cache):
        mask = torch.zeros(2, 1, 1, new.shape[1] + (cache[0].shape[2] if cache else 0))
        return layer(new, input_mask=mask, layer_past=cache, use_cache=True)

    sequence = torch.randn(2, 4, 16)
    expected, _ = step(sequence.flip(0), None)
    _, cache = step(sequence[:, :3], None)
    actual, _ = step(sequence[:, 3:].flip(0), tuple(each.flip(0) for each in cache))
    torch.testing.assert_close(actual, expected[:, 3:])


CHECKS = (
    *(injection, hybrid_engine, inference_options, rope_frequencies),
    *(engine_as_model, weight_quantization, layer_cache),
)
