"""Fixes to how QuantizedParameter is quantized, moved, copied and pickled."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...native.tensors import check_dense
from ...quantized import codec
from ..patching import Function, replace, wrap
from . import where_ours
from .fp_quantize import format_of
from .weights import has_other_quantizer, is_packed, padded


def _packed_dtype(config: Any) -> Any:
    return getattr(config, "q_dtype", torch.uint8)  # It is a setting from 0.16.4.


def _ensure_quantized(parameter: Any, tensor: Tensor) -> None:
    config, quantizer, values = parameter.quantization_config, parameter.quantizer, tensor.data
    if values.dtype == _packed_dtype(config) or values.is_meta or not values.numel():
        return
    settings = {"q_bits": config.q_bits, "q_mantisa_bits": config.mantissa_bits}
    if has_other_quantizer(parameter):
        tensor.data = quantizer.quantize(values, **settings)
        return
    if _packed_dtype(config) != torch.uint8:
        raise ValueError(f"q_dtype is {config.q_dtype}, but must be torch.uint8.")
    check_dense("the weight", values)
    groups, _ = codec.shape_for(values.numel(), format_of(quantizer, *settings.values()))
    tensor.data = quantizer.quantize(padded(values, groups * quantizer.group_size), **settings)
    quantizer.orig_shape = values.shape


def _dequantized(parameter: Any) -> Any:
    config, quantizer = parameter.quantization_config, parameter.quantizer
    data: Tensor = parameter.data
    if data.dtype != _packed_dtype(config):
        return data
    if has_other_quantizer(parameter):
        return quantizer.dequantize(data, q_bits=config.q_bits, q_mantisa_bits=config.mantissa_bits)
    if quantizer.orig_dtype is None:
        raise ValueError(
            "This QuantizedParameter was made from bytes alone, and knows no shape. Pass the "
            "quantizer that made them too, or load them with the layer's load_state_dict()."
        )
    format, size = format_of(quantizer, config.q_bits, config.mantissa_bits), quantizer.orig_shape
    packed = codec.as_packed("the weight", data, format, size.numel())
    return codec.dequantized(packed, quantizer.orig_dtype)[: size.numel()].view(size)


def _like(parameter: Any, data: Tensor, attributes: Mapping[str, Any]) -> Any:
    result = Tensor._make_subclass(type(parameter), data, False)
    vars(result).update(attributes)
    return result


def _to(parameter: Any, *args: Any, **kwargs: Any) -> Any:
    is_copied = kwargs.pop("copy", False)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    attributes, old = dict(vars(parameter)), parameter.data
    if is_packed(old) and dtype not in (None, old.dtype):
        # A cast would treat the packed bytes as numbers, so only the dequantized dtype changes.
        attributes["quantizer"] = copy.copy(parameter.quantizer)
        attributes["quantizer"].orig_dtype, dtype = dtype, old.dtype
    data = old.to(device, dtype, non_blocking, is_copied)
    if data.is_meta and not old.is_meta:
        return data  # torch rebuilds the parameter for this move, and takes no subclass.
    result = _like(parameter, data, attributes)
    if hasattr(result.quantizer, "to"):
        result.quantizer.to(data.device, non_blocking=non_blocking)
    result._ensure_quantized(result)
    return result


@where_ours
def quantize_anywhere(module: ModuleType) -> None:
    """Makes QuantizedParameter quantize any size on any device, and survive a cast.

    Stock quantizes only on an accelerator and in whole groups, and a cast corrupts the bytes.
    """
    replace(
        module.QuantizedParameter,
        _ensure_quantized=_ensure_quantized,
        dequantized=_dequantized,
        to=_to,
    )


@where_ours
def copy_whole(module: ModuleType) -> None:
    """Makes copying and pickling a QuantizedParameter keep its class and attributes.

    In stock, a copy fails or keeps the old memory alive, and pickling gives a plain Parameter.
    """
    kind = module.QuantizedParameter

    def get_state(parameter: Any) -> dict[str, Any]:
        return {**vars(parameter), "data": parameter.data, "requires_grad": False}

    def deep_copy(parameter: Any, memo: dict[int, Any]) -> Any:
        return _like(parameter, parameter.data.clone(), copy.deepcopy(vars(parameter), memo))

    def reduce(parameter: Any, protocol: int) -> tuple[Any, ...]:
        arguments = parameter.data, False, parameter.quantization_config, parameter.quantizer
        return type(parameter), arguments, get_state(parameter)

    @wrap(kind, "__setstate__")
    def _(original: Function, parameter: Any, state: dict[str, Any]) -> None:
        original(parameter, state)
        vars(parameter).update({name: state[name] for name in state.keys() - dir(Tensor)})

    replace(
        kind,
        __getstate__=get_state,
        __deepcopy__=deep_copy,
        __copy__=lambda parameter: _like(parameter, parameter.data, vars(parameter)),
        __reduce_ex__=reduce,
    )
