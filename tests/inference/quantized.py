"""The values that a quantized model stands for, read from its state dict."""

import copy

import torch


def decoded(state, name, inputs, is_transposed=False):
    """Returns a state dict's quantized matrix in float64, by the format that the docs give."""
    codes, scale = state[f"{name}.weight"], state[f"{name}.scale"].double()
    codes = (codes.t() if is_transposed else codes).long()
    if f"{name}.weight_format" in state:
        codes = torch.stack([codes % 16, codes // 16], 2).flatten(1) - 8
    scale = scale.reshape(len(codes), -1)
    values = (codes * scale.repeat_interleave(codes.shape[1] // scale.shape[1], 1))[:, :inputs]
    values = values * state.get(f"{name}.input_scale", 1)
    return values.t() if is_transposed else values


def with_weights_of(ours, plain):
    """Returns the plain model with the values that the quantized one stands for.

    float32 holds them exactly, and the Llama of transformers 4.31 cannot run in float64.
    """
    twin, state = copy.deepcopy(plain).half(), ours.state_dict()
    for name, module in twin.named_modules():
        if f"{name}.scale" in state:
            is_transposed = not isinstance(module, torch.nn.Linear)
            inputs = module.weight.shape[0 if is_transposed else 1]
            module.weight = torch.nn.Parameter(decoded(state, name, inputs, is_transposed))
    return twin.float()
