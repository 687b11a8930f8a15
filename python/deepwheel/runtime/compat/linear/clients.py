"""Makes transformers, its Trainer and PEFT handle a model that has our layers.

They are patched when the first layer is made, so other programs never meet the patches.
"""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..clients.frozen_inputs import needing_a_gradient
from ..clients.imports import when_imported
from ..patching import Function, overridden, wrap
from . import notes, peft_layers, saving, unmerged, where_ours
from .engine import made_whole
from .kinds import has_adapter, layers_of
from .weights import Layout


def _with_input_gradient(checkpoint: Function, block: Function, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(block, *needing_a_gradient(args), **kwargs)


def _patch_models(module: Any) -> None:
    kind = module.PreTrainedModel
    wrap(kind, "save_pretrained")(saving.save_pretrained)
    if not hasattr(kind, "_set_gradient_checkpointing"):  # before 4.35
        return

    @wrap(kind, "_set_gradient_checkpointing")
    def _(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        key = "gradient_checkpointing_func"
        if key in kwargs and any(map(has_adapter, layers_of(model).values())):
            kwargs[key] = functools.partial(_with_input_gradient, kwargs[key])
        return original(model, *args, **kwargs)


def _load_with_parts(load: Function, trainer: Any, folder: str, *args: Any, **kwargs: Any) -> None:
    """Follows Trainer's loading of merged weights with the bases and adapters that they hold."""
    model, path = trainer.model, Path(folder, unmerged.file_name())
    if trainer.is_deepspeed_enabled or not (layers := layers_of(model)) or not path.exists():
        load(trainer, *args, **kwargs)
        return
    warn, ours = trainer._issue_warnings_after_load, tuple(f"{name}." for name in layers)

    def warn_of_the_rest(result: Any) -> None:
        missing = [key for key in result.missing_keys if not key.startswith(ours)]
        warn(result._replace(missing_keys=missing))

    with closing(unmerged.Reader(path)) as reader:
        for name, layer in layers.items():
            rank = layer.lora_config.lora_r if has_adapter(layer) else None
            if (parts := reader.parts(name, model)) and parts.rank != rank:
                raise ValueError(
                    f"{folder} has lora_r {parts.rank} for {name}, but the model has {rank}. "
                    "Resume with the LoRAConfig that it was trained with."
                )
        with overridden(trainer, _issue_warnings_after_load=warn_of_the_rest):
            load(trainer, *args, **kwargs)
        for name, layer in layers.items():
            if parts := reader.parts(name, model):
                state = torch.nn.Module().state_dict()
                state["weight"] = parts.base_for(Layout.of(layer))
                state._metadata[""][notes.KEY] = parts.note  # type: ignore[attr-defined]
                layer.load_state_dict(state, strict=False)
                parts.load_adapter(layer)


def _patch_trainer(module: Any) -> None:
    @wrap(module.Trainer, "save_model")
    def _(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as changes:
            if layers_of(trainer.model):  # Only one rank goes on to save_pretrained().
                changes.enter_context(made_whole(trainer.model, trainer.args.should_save))
                if engine := trainer.deepspeed:  # Nothing could merge a ZeRO-3 checkpoint later.
                    always = {"zero_gather_16bit_weights_on_model_save": lambda: True}
                    changes.enter_context(overridden(engine, **always))
            return original(trainer, *args, **kwargs)

    @wrap(module.Trainer, "_load_from_checkpoint")
    def _(original: Function, trainer: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(trainer, *args, **kwargs).arguments
        _load_with_parts(original, trainer, given["resume_from_checkpoint"], *args, **kwargs)

    @wrap(module.Trainer, "_load_best_model")
    def _(original: Function, trainer: Any) -> None:
        _load_with_parts(original, trainer, trainer.state.best_model_checkpoint)


@functools.cache
def _connect() -> None:
    when_imported("transformers.modeling_utils", _patch_models)
    when_imported("transformers.trainer", _patch_trainer)
    when_imported("peft", peft_layers.patch)


@where_ours
def connect_on_first_layer(module: ModuleType) -> None:
    """Makes save_pretrained(), Trainer and PEFT's merge keep what a model has learnt.

    Stock's adapters are dropped when the saved model is loaded, and PEFT adds floats to its bytes.
    """
    for kind in (module.QuantizedLinear, module.LoRAOptimizedLinear):
        for name in ("__init__", "__setstate__"):

            @wrap(kind, name)
            def _(original: Function, *args: Any, **kwargs: Any) -> None:
                _connect()
                original(*args, **kwargs)
