"""The arithmetic of each exact class of linear layer, norm and activation."""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from ..native.abi import Function
from .classes import plain_class
from .stock import is_stock_class

LINEARS = ("Linear", "Conv1D")

ACTIVATIONS = {
    **dict.fromkeys(
        ("NewGELUActivation", "FastGELUActivation", "PytorchGELUTanh", "GELUTanh", "BloomGelu"),
        Function.GELU_TANH,
    ),
    "GELUActivation": Function.GELU,
    "ReLU": Function.RELU,
    **dict.fromkeys(("SiLU", "SiLUActivation"), Function.SILU),
}


class NormKind(NamedTuple):
    function: Function
    eps: str  # the attribute
    gain_offset: float = 0.0


NORMS = {"LayerNorm": NormKind(Function.LAYER_NORM, "eps")}


def rms_norm(name: str, eps: str = "variance_epsilon", gain_offset: float = 0.0) -> None:
    """Declares a class of transformers an RMS norm, whose gain is `weight + gain_offset`."""
    NORMS[name] = NormKind(Function.RMS_NORM, eps, gain_offset)


def stock_name(module: nn.Module) -> str:
    """Returns the name of its class if that is torch's or transformers' own, or else nothing."""
    kind = plain_class(module)
    return kind.__name__ if is_stock_class(kind) else ""
