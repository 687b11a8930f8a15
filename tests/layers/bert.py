"""Builds DeepSpeed's BERT training layer, and computes the same layer in plain torch."""

import torch
from torch.nn import functional


def make_layer(width=24, heads=3, inner=37, dropout=0.0, **options):
    from deepspeed.ops.transformer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer

    config = DeepSpeedTransformerConfig(
        *(2, width, inner, heads, dropout, dropout, 1, 0.2), layer_norm_eps=1e-5, **options
    )
    layer = DeepSpeedTransformerLayer(config).to(torch.empty(0).device)
    with torch.no_grad():
        for weight in layer.parameters():
            weight.add_(torch.randn_like(weight) / 8)
    return layer


def plain(weights, config, x, mask, kept=(1, 1, 1)):
    """Computes the layer in plain torch. `kept` holds the multipliers of its three dropouts."""

    def linear(values, weight, bias):
        return functional.linear(values, weights[weight], weights[bias])

    def norm(values, name):
        gain, shift = weights[f"{name}w"], weights[f"{name}b"]
        return functional.layer_norm(values, gain.shape, gain, shift, config.layer_norm_eps)

    def attend(values):
        parts = linear(values, "attn_qkvw", "attn_qkvb").chunk(3, -1)
        query, key, value = (p.unflatten(-1, (config.heads, -1)).transpose(1, 2) for p in parts)
        scores = query @ key.mT / query.shape[-1] ** 0.5 + (0 if mask is None else mask)
        context = ((scores.softmax(-1) * kept[0]) @ value).transpose(1, 2).flatten(2)
        return linear(context, "attn_ow", "attn_ob") * kept[1]

    def mlp(values):
        inner = functional.gelu(linear(values, "inter_w", "inter_b"), approximate="tanh")
        return linear(inner, "output_w", "output_b") * kept[2]

    if config.pre_layer_norm:
        x = x + attend(norm(x, "norm_"))
        return x + mlp(norm(x, "attn_n"))
    x = norm(x + attend(x), "attn_n")
    return norm(x + mlp(x), "norm_")


def assert_near(actual, expected, roundings=4):
    """Asserts that the error is within `roundings` roundings of the largest expected value."""
    assert actual.shape == expected.shape
    unit = max(torch.finfo(actual.dtype).eps, 1e-6) * max(expected.abs().max().item(), 1e-2)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=roundings * unit)
