"""How a layer of deepspeed.linear holds its base weight: quantized, sharded, offloaded or plain."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from deepspeed import comm
from deepspeed.linear.quantization import QuantizedParameter
from deepspeed.ops.fp_quantizer import FP_Quantize
from torch import Tensor
from torch.nn import Parameter

from ...native.minifloats import Format
from ...quantized import codec
from ...quantized.matmul import Matrix, PackedMatrix
from .fp_quantize import format_of

# The engine reads these. The first keeps it from broadcasting one rank's shard to all.
_MARKS = ("ds_optim_param", "ds_offload")


def is_packed(weight: Tensor) -> bool:
    """Whether the tensor holds quantized bytes, not floats."""
    return weight.dtype == torch.uint8


def stored(layer: Any) -> Any:
    """Returns a layer's weight parameter. `layer.weight` may be a float view, as views.py says."""
    return layer._parameters["weight"]


def is_transposed(layer: Any) -> bool:
    """Whether the weight has a row for each input, as that of GPT-2's Conv1D has."""
    return bool(vars(layer).get("is_transposed"))


def has_other_quantizer(weight: Tensor) -> bool:
    """Whether the weight has an application's own quantizer, whose bytes only that can read."""
    return hasattr(weight, "quantizer") and type(weight.quantizer) is not FP_Quantize


def padded(values: Tensor, size: int) -> Tensor:
    """Flattens the values, and pads them with zeros to `size`."""
    missing = size - values.numel()
    return torch.nn.functional.pad(values.flatten(), (0, missing)) if missing else values.flatten()


def gathered(shard: Tensor, shards: int) -> Tensor:
    """All-gathers shards along the first dimension. Every rank must call it."""
    whole = shard.new_empty((shards * len(shard), *shard.shape[1:]))
    as_bytes = (each.contiguous().view(-1).view(torch.uint8) for each in (whole, shard))
    comm.all_gather_into_tensor(*as_bytes)
    return whole


class Layout(NamedTuple):
    """A base weight's full shape, its float dtype, and how it is quantized and sharded."""

    shape: tuple[int, ...]  # A stack of experts has their number first.
    dtype: torch.dtype
    config: Any = None  # a QuantizationConfig
    shards: int = 1

    @classmethod
    def of(cls, layer: Any) -> Layout:
        weight = layer._parameters.get("weight")  # Indexing would make ZeRO-3 gather it.
        config = getattr(weight, "quantization_config", None) or layer.quantization_config
        if shape := vars(layer).get("weight_shape"):
            return cls(shape, layer.dtype, config, vars(layer).get("zero_shards", 1))
        if "lora_config" not in vars(layer):
            shape = getattr(getattr(weight, "quantizer", None), "orig_shape", ())
            shape = shape if len(shape) == 2 else (layer.out_features, layer.in_features)
            return cls(tuple(shape), layer.dtype, config)
        shape = layer.output_dim, layer.input_dim
        if layer.disabled:
            return cls(shape, layer.dtype)
        return cls(shape, layer.dtype, config, layer.zero_shards)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The shape of this rank's values.

        A shard holds whole quantization groups, so the concatenated shards are the whole weight's
        bytes.
        """
        if self.shards == 1:
            return self.shape
        unit = self.config.group_size if self.config else 1
        return (-(-self.size // (self.shards * unit)) * unit,)

    def format(self, weight: Any = None) -> Format:
        bits, mantissa_bits = self.config.q_bits, self.config.mantissa_bits
        if hasattr(weight, "quantizer"):
            return format_of(weight.quantizer, bits, mantissa_bits)
        return codec.format_for(bits, mantissa_bits, self.config.group_size, None)

    def share_of(self, whole: Tensor) -> Tensor:
        """Returns this rank's zero-padded shard of a whole weight, float or quantized."""
        if self.shards == 1:
            return whole
        [count] = self.local_shape
        rows = whole if is_packed(whole) else whole.flatten()
        count //= self.config.group_size if is_packed(whole) else 1
        mine = rows[comm.get_rank() * count :][:count]
        return torch.cat([mine, mine.new_zeros((count - len(mine), *mine.shape[1:]))])

    def joined(self, shard: Tensor) -> Tensor:
        """Gathers the shards into the whole weight, undoing share_of(). Every rank must call it."""
        if self.shards == 1:
            return shard
        whole = gathered(shard, self.shards)
        if is_packed(whole):
            return whole[: codec.shape_for(self.size, self.format())[0]]
        return whole[: self.size].view(self.shape)

    def parameter(self, share: Tensor, has_zero: bool | None = None) -> Parameter:
        """Makes the frozen weight parameter from this rank's shard, float or quantized."""
        if self.config is None:
            return Parameter(share.to(self.dtype), requires_grad=False)
        weight: Any = QuantizedParameter(share, quantization_config=self.config)
        if is_packed(share):
            weight.quantizer.has_zero = has_zero
        if is_packed(weight):
            weight.quantizer.orig_shape = torch.Size(self.local_shape)
            weight.quantizer.orig_dtype = self.dtype
        return weight  # type: ignore[no-any-return]


def set_weight(layer: Any, weight: Parameter) -> None:
    """Replaces a layer's weight, and keeps the marks that the engine reads from it."""
    vars(weight).update(
        {name: vars(layer.weight)[name] for name in _MARKS & vars(layer.weight).keys()}
    )
    layer.weight = weight


def as_matrix(layer: Any, whole: Tensor) -> Matrix:
    """Returns a layer's whole base weight as one matrix, with any experts one below the other."""
    layout = Layout.of(layer)
    if not is_packed(whole):
        return whole.flatten(0, -2)
    packed = codec.as_packed("the weight", whole, layout.format(stored(layer)), layout.size)
    return PackedMatrix(packed, math.prod(layout.shape[:-1]), layout.shape[-1])


def whole_weight(layer: Any, device: torch.device) -> Matrix:
    """Returns a layer's gathered base weight, moved to `device` if it was offloaded.

    It stays quantized, unless it has an application's own quantizer.
    """
    weight = stored(layer)
    data = weight.dequantized() if has_other_quantizer(weight) else weight.data
    if getattr(weight, "ds_offload", False):
        data = data.to(device)
    return as_matrix(layer, Layout.of(layer).joined(data))
