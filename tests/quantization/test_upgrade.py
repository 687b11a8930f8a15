"""The changelog's steps for state that 0.1.0 saved of models that Init now converts differently."""

import pytest
import torch
import transformers
from deepspeed.linear import OptimizedLinear, merge_lora

from .architectures import QUANTIZATION, cases, logits, lora_for, opened, plain_model, tuned


def layer_like(linear, lora=None):
    sizes = linear.in_features, linear.out_features, linear.bias is not None
    return OptimizedLinear(*sizes, lora, QUANTIZATION, dtype=torch.float32)


def as_it_was(plain, lora):
    """It converted only nn.Linear. With LoRA it froze all else, and without it spared no head."""
    plain.requires_grad_(lora is None)
    for name, each in [*plain.named_modules()]:
        if type(each) is torch.nn.Linear and (lora is None or name.endswith("_proj")):
            (layer := layer_like(each, lora)).load_state_dict(each.state_dict(), strict=False)
            owner, _, child = name.rpartition(".")
            setattr(plain.get_submodule(owner), child, layer)
    return tuned(plain)


def trained(model):
    return [name for name, each in model.named_parameters() if each.requires_grad]


@pytest.mark.parametrize("name", cases("qwen3-moe"))
@pytest.mark.parametrize("has_lora", [True, False])
def test_float_experts_and_a_new_head(name, has_lora, tmp_path):
    plain_model(name).save_pretrained(tmp_path)
    kind, lora = (
        transformers.AutoModelForSequenceClassification,
        lora_for(name) if has_lora else None,
    )
    old = as_it_was(opened(kind, tmp_path), lora)

    model = opened(kind, tmp_path, lora, QUANTIZATION)
    for layer in model.model.layers:
        merge_lora(layer.mlp.experts).requires_grad_(not has_lora)
    if has_lora:
        model.score.requires_grad_(False)
    else:
        model.score = layer_like(model.score)
    model.load_state_dict(old.state_dict())
    assert torch.equal(logits(model), logits(old))
    assert trained(model) == trained(old)  # so the optimizer's state fits too
