"""Converts a model to a dtype, less the tensors that are better left as they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .projection import HALVES, Projection


def _kept_in_float32(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[nn.Module, str]]:
    """Yields each tensor, by its module and name, that from_pretrained() leaves in float32."""
    is_16_bit = any(each.dtype in HALVES for each in model.parameters())
    for module in model.modules():
        for name in module._buffers:
            # At position 3,000, a RoPE frequency of 16 bits is off by whole turns.
            if "inv_freq" in name or (is_16_bit and name in module._non_persistent_buffers_set):
                yield module, name
        words = {*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())}
        if dtype == torch.float16:
            words.update(getattr(module, "_keep_in_fp32_modules", None) or ())
        for path, part in module.named_modules() if words and is_16_bit else ():
            if words & {*path.split(".")}:
                yield from ((part, name) for name in part._parameters)


@contextmanager
def _sparing_half_weights(model: nn.Module) -> Iterator[None]:
    """Hides GPT-2's injected 16-bit matrices from a conversion to float32, as integers.

    Speech apps round their model to float16 and then ask for float32. Widening the weights as they
    are read gives the same results from half the bytes.
    """
    layers = (each for each in model.modules() if isinstance(each, Projection))
    weights = (each.weight for each in layers if not isinstance(each, nn.Linear))
    spared = {each: each.dtype for each in weights if each.dtype in HALVES and not each.requires_grad}
    for weight in spared:
        weight.data = weight.data.view(torch.int16)
    try:
        yield
    finally:
        for weight, dtype in spared.items():
            weight.data = weight.data.view(dtype)


def convert(model: nn.Module, dtype: torch.dtype) -> None:
    """Does what model.half(), bfloat16() or float() does, but keeps what needs its precision."""
    if dtype == torch.float32:
        with _sparing_half_weights(model):
            model.float()
        return
    kept: list[tuple[nn.Module, str, Tensor]] = []
    for module, name in _kept_in_float32(model, dtype):
        if (tensor := getattr(module, name)) is not None and tensor.dtype == torch.float32:
            kept.append((module, name, tensor.data))
    (model.half if dtype == torch.float16 else model.bfloat16)()
    for module, name, values in kept:
        getattr(module, name).data = values
