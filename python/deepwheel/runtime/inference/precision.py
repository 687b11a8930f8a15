"""Converts a model to a dtype, less the tensors that are better left as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .projection import HALVES, Projection

Place = tuple[nn.Module, str]  # a tensor's module and name


def _others_in_float32(model: nn.Module, dtype: torch.dtype) -> Iterator[Place]:
    """Yields what from_pretrained() has left in float32 in a 16-bit model, besides frequencies."""
    if not any(each.dtype in HALVES for each in model.parameters()):
        return
    for module in model.modules():
        yield from ((module, name) for name in module._non_persistent_buffers_set)
        words = {*(getattr(module, "_keep_in_fp32_modules_strict", None) or ())}
        if dtype == torch.float16:
            words.update(getattr(module, "_keep_in_fp32_modules", None) or ())
        for path, part in module.named_modules() if words else ():
            if words & {*path.split(".")}:
                yield from ((part, name) for name in part._parameters)


@contextmanager
def keeping_precision(model: nn.Module, others: Iterable[Place] = ()) -> Iterator[None]:
    """Undoes a conversion from float32 of RoPE's frequencies, and of those other tensors.

    At position 3,000, a frequency of 16 bits is off by whole turns.
    """
    buffers = ((module, name) for module in model.modules() for name in module._buffers)
    places = (*(place for place in buffers if "inv_freq" in place[1]), *others)
    tensors = {place: each for place in places if (each := getattr(*place, None)) is not None}
    kept = {place: each.data for place, each in tensors.items() if each.dtype == torch.float32}
    yield
    for place, values in kept.items():
        tensor = getattr(*place)
        tensor.data = values.to(tensor.device)


@contextmanager
def _sparing_half_weights(model: nn.Module) -> Iterator[None]:
    """Hides GPT-2's injected 16-bit matrices from a conversion to float32, as integers.

    Speech apps round their model to float16 and then ask for float32. Widening the weights as they
    are read gives the same results from half the bytes.
    """
    layers = (each for each in model.modules() if isinstance(each, Projection))
    weights = (each.weight for each in layers if not isinstance(each, nn.Linear))
    spared = {
        each: each.dtype for each in weights if each.dtype in HALVES and not each.requires_grad
    }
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
    with keeping_precision(model, _others_in_float32(model, dtype)):
        (model.half if dtype == torch.float16 else model.bfloat16)()
