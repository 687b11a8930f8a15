"""Fixes for loading a checkpoint's weights alone, and for the settings that a load overwrites."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from typing import Any

from ..offload.checkpoints import uses_disk
from ..patching import Function, overridden, wrap


def _shapes(groups: Any) -> list[list[tuple[str, Any]]]:
    return [list(group.items()) for group in groups or ()]


def _partitions_fit(engine: Any, checkpoint: dict[str, Any]) -> bool:
    has_same_ranks = checkpoint["dp_world_size"] == engine.seq_dp_world_size
    ours = _shapes(engine._get_zero_param_shapes())
    return bool(has_same_ranks and _shapes(checkpoint.get("param_shapes")) == ours)


def _load_by_name(engine: Any, directory: str, tag: object, options: dict[str, Any]) -> None:
    """Loads ZeRO-3 weights that were partitioned in another way, by putting them together."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    whole = {"module": get_fp32_state_dict_from_zero_checkpoint(directory, str(tag))}
    type(engine).load_module_state_dict(engine, whole, **{**options, "fetch_z3_params": True})


def _weights_of_zero3(engine: Any) -> dict[str, Function]:
    """Returns overrides that read the weights where ZeRO-3 keeps them: in the optimizer's files."""
    load_model, load_module = engine._load_checkpoint, engine.load_module_state_dict
    load_zero = engine._load_zero_checkpoint

    def model(directory: str, tag: object, **options: Any) -> Any:
        def weights(checkpoint: dict[str, Any], **options: Any) -> None:
            if not _partitions_fit(engine, checkpoint):
                _load_by_name(engine, directory, tag, options)
                return
            load_module(checkpoint, **options)
            engine.loaded_checkpoint_dp_world_size = checkpoint["dp_world_size"]
            if load_zero(directory, tag, load_optimizer_states=False) is False:
                raise FileNotFoundError(
                    f"The checkpoint {tag} in {directory} lacks its *optim_states.pt files, in "
                    "which ZeRO-3 keeps the weights. Copy the whole folder."
                )

        with overridden(engine, load_module_state_dict=weights):
            # With False, some releases put together the weights of the latest tag instead.
            return load_model(directory, tag, **{**options, "load_optimizer_states": True})

    return {"_load_checkpoint": model, "_load_zero_checkpoint": lambda *_, **__: True}


def _weights_below_zero3(engine: Any, *, is_module_only: bool) -> dict[str, Function]:
    """Returns overrides that load the saved masters only if they are laid out as ours are."""
    load_module, load_zero = engine.load_module_state_dict, engine._load_zero_checkpoint
    fit = False

    def weights(checkpoint: dict[str, Any], **options: Any) -> None:
        nonlocal fit
        fit = engine.zero_optimization() and _partitions_fit(engine, checkpoint)
        load_module(checkpoint, **options)

    def masters(directory: str, tag: object, **options: Any) -> Any:
        # Only releases before 0.13 come here for load_module_only.
        return fit and not is_module_only and load_zero(directory, tag, load_optimizer_states=False)

    return {"load_module_state_dict": weights, "_load_zero_checkpoint": masters}


def load_weights_alone(module: Any) -> None:
    """Makes load_module_only and load_optimizer_states=False load the tag's weights."""
    signature = inspect.signature(module.DeepSpeedEngine.load_checkpoint)

    @wrap(module.DeepSpeedEngine, "load_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(engine, *args, **kwargs).arguments
        is_module_only = bool(given.get("load_module_only"))
        is_whole = given.get("load_optimizer_states", True) and not is_module_only
        wrapper = engine.optimizer
        is_trained = getattr(engine, "basic_optimizer", None) is not None
        if is_whole or not is_trained or engine.load_universal_checkpoint():
            return original(engine, *args, **kwargs)
        with ExitStack() as overrides:
            if not engine.zero_optimization_partition_weights():
                methods = _weights_below_zero3(engine, is_module_only=is_module_only)
                overrides.enter_context(overridden(engine, **methods))
            elif not uses_disk(engine) and not engine.has_moe_layers:
                overrides.enter_context(overridden(engine, **_weights_of_zero3(engine)))
            if not hasattr(wrapper, "refresh_fp32_params") or uses_disk(engine):
                overrides.enter_context(overridden(wrapper, refresh_fp32_params=lambda: None))
            return original(engine, *args, **kwargs)


def keep_clipping(module: Any) -> None:
    """Keeps the config's gradient_clipping, which stock replaces with the checkpoint's."""

    @wrap(module.DeepSpeedEngine, "load_checkpoint")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(engine.optimizer, "clip_grad"):
            return original(engine, *args, **kwargs)
        with overridden(engine.optimizer, clip_grad=engine.optimizer.clip_grad):
            return original(engine, *args, **kwargs)
