"""Makes save_pretrained() write an injected model as the plain one."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn

from .formats import QUANTIZED_KEYS
from .projection import Projection


def _projections(model: nn.Module) -> dict[str, Projection]:
    named = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in named if isinstance(module, Projection)}


def plain_state_dict(model: nn.Module, state: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """Returns the model's state dict, or the one given, with the plain model's keys and types."""
    projections = _projections(model)
    if any(each.is_shard for each in projections.values()):
        raise ValueError(
            "With tensor parallelism, this rank holds only a part of each matrix. Save the model "
            "before init_inference(), or pass it save_mp_checkpoint_path."
        )
    state = dict(model.state_dict() if state is None else state)
    for name, module in projections.items():
        if (weight := state.get(f"{name}.weight")) is None:
            continue
        keys = (key for key in QUANTIZED_KEYS if module.is_quantized and f"{name}.{key}" in state)
        own = {"weight": weight, **{key: state.pop(f"{name}.{key}") for key in keys}}
        if (tied := module.tied_weight()) is not None:
            # A shared tensor is left out of the file, and PEFT unties the config of a rounded head.
            is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
            weight = tied.detach() if is_tied else tied.detach().to("cpu", copy=True)
        elif module.is_quantized or module.is_narrow:  # on the CPU, since a GPU may have no room
            weight = module.as_floats({key: each.cpu() for key, each in own.items()})
        state[f"{name}.weight"] = weight.contiguous()
    return state


@functools.cache
def save_plainly() -> None:
    """Wraps transformers' own method, since the model that is saved may hold the injected one."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    original, signature = base.save_pretrained, inspect.signature(base.save_pretrained)

    @functools.wraps(original)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call, layers = signature.bind(model, *args, **kwargs), _projections(model).values()
        if any(each.is_quantized or each.is_narrow or each.is_shard for each in layers):
            call.arguments["state_dict"] = plain_state_dict(model, call.arguments.get("state_dict"))
        return original(*call.args, **call.kwargs)

    base.save_pretrained = save_pretrained
