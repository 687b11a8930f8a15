"""The output head of a quantized model, which has int8 weights whatever the layers have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import rounding
from .classes import is_traced
from .projection import Projection, frozen
from .rounding import Scheme

# A final norm whose largest gain is so many times its median gives inputs with outliers.
_UNEVEN = 4


class _Tie(NamedTuple):
    """The embedding that the head's weights were rounded from."""

    embedding: nn.Module
    weight: Tensor
    version: int

    @classmethod
    def to(cls, embedding: Any) -> _Tie:
        weight = embedding.weight
        return cls(embedding, weight, 0 if weight.is_inference() else weight._version)


def _input_scale(gain: Tensor | None) -> Tensor | None:
    """Returns powers of two that shrink the input's outliers, whose weights then grow to match.

    An outlier magnifies its weights' rounding errors. Without this GPT-2's perplexity rises by 3%.
    """
    if gain is None or (sizes := gain.float().abs()).max() < _UNEVEN * sizes.median():
        return None
    return 0.5 ** ((sizes / sizes.median()).log2() / 2).nan_to_num(0).clamp(0, 4).round()


class Head(Projection):
    """It turns back into floats when it is given float weights, or is to be trained."""

    _deepwheel_tie: _Tie | None = None

    def quantize_as_head(self, embedding: nn.Module | None, gain: Tensor | None) -> None:
        """Takes any embedding that shares the weights, and the gain of the norm before the head."""
        vars(self)["_deepwheel_tie"] = _Tie.to(embedding) if embedding else None
        self._round(self.weight, _input_scale(gain), torch.float32)

    def _round(self, weight: Tensor, input_scale: Tensor | None, dtype: torch.dtype) -> None:
        factors = None if input_scale is None else 1 / input_scale.to(weight.device, torch.float32)
        self.adopt(rounding.quantized(weight, Scheme(8), factors), dtype)
        if factors is not None:
            self.input_scale = frozen((1 / factors).to(dtype))

    def _follow_embedding(self) -> None:
        """Rounds the embedding again, if it has been replaced or changed in place."""
        tie = self._deepwheel_tie
        if tie is None or not self.is_quantized:
            return
        now = _Tie.to(tie.embedding)
        if now.weight is not tie.weight or now.version != tie.version:
            self._round(now.weight, self._parameters.get("input_scale"), self.scale.dtype)
            vars(self)["_deepwheel_tie"] = now

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._follow_embedding()
        twin: Any = super().__deepcopy__(memo)
        twin._note_embedding()
        return twin

    def _note_embedding(self) -> None:
        if tie := self._deepwheel_tie:
            vars(self)["_deepwheel_tie"] = _Tie.to(tie.embedding)

    def as_floats(self, own: Mapping[str, Any]) -> Tensor:
        floats, input_scale = super().as_floats(own), own.get("input_scale")
        return floats if input_scale is None else floats * input_scale

    def tied_weight(self) -> nn.Parameter | None:
        tie = self._deepwheel_tie
        return tie.embedding._parameters["weight"] if tie and self.is_quantized else None

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad and self.is_quantized:
            self.dequantize()
        return super().requires_grad_(requires_grad)

    def _save_to_state_dict(self, *args: Any) -> None:
        self._follow_embedding()
        super()._save_to_state_dict(*args)

    def _prepare_to_load(self, given: dict[str, Tensor], prefix: str) -> None:
        if given["weight"].is_floating_point():
            if self.is_quantized:
                self.dequantize()
            return
        self._make_room_for(given, prefix)
        self._parameters.pop("input_scale", None)
        if "input_scale" in given:
            self.input_scale = frozen(self.scale.new_ones(self.matrix().inputs))
        self._note_embedding()

    def forward(self, input: Tensor) -> Any:
        if not is_traced():
            if not self.runs_stock_code():
                return self.plain_class.forward(self.plain_twin(), input)
            self._follow_embedding()
        input_scale = self._parameters.get("input_scale")
        return super().forward(input if input_scale is None else input * input_scale)
