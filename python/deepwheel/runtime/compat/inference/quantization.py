"""Makes DeepSpeed's weight_quantization reach the layers of an injected model."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from torch import nn

from ..patching import Function, wrap


def quantize_in_groups(model: nn.Module, forms: dict[str, Any]) -> None:
    from deepspeed.inference.quantization.quantization import _init_group_wise_weight_quantization

    _init_group_wise_weight_quantization(model, {"weight_quantization": {"post_init_quant": forms}})


def reach_every_match(module: ModuleType) -> None:
    """DeepSpeed looks for the exact classes Linear and Embedding, so the matches become those."""

    @wrap(module, "_init_group_wise_weight_quantization")
    def _(original: Function, model: nn.Module, ds_config: dict[str, Any]) -> Any:
        from ...inference.arithmetic import stock_name
        from ...inference.classes import Injected, become

        keys = ds_config.get("weight_quantization", {}).get("post_init_quant", ())
        named = model.named_modules()
        matches = {name: each for name, each in named if any(key in name for key in keys)}
        for name, each in matches.items():
            if stock_name(each) == "Conv1D":
                why = "DeepSpeed quantizes no Conv1D"
            elif isinstance(each, Injected) and "scale" in each._parameters:
                why = "it is quantized already"
            elif getattr(each, "is_shard", False):
                why = "tensor parallelism has split it"
            else:
                continue
            raise ValueError(
                f"weight_quantization matches {name}, but {why}. Leave it out, and quantize by "
                "init_inference(dtype=torch.int8) instead."
            )
        for each in matches.values():
            if isinstance(each, Injected) and isinstance(each, (nn.Linear, nn.Embedding)):
                become(each, None)
        return original(model, ds_config)
