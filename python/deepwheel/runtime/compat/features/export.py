"""Gives zero_to_fp32 our reader, and makes the engine save all that an export needs."""

from __future__ import annotations

import copy
import inspect
from pathlib import Path
from typing import Any

from ..checkpoints.loading import check_export
from ..checkpoints.outputs import exporter_of
from ..patching import Function, swapped, wrap
from ..scripts import change_script
from . import saved_weights

_READ = "_get_fp32_state_dict_from_zero_checkpoint"


def use_our_reader(module: Any) -> None:
    """Changes the module zero_to_fp32, or a copy of it from any release."""
    is_lazy = hasattr(module, "to_torch_tensor")

    def materialized(weights: dict[str, Any]) -> dict[str, Any]:
        if is_lazy:
            return weights
        tensors = {each: each.contiguous() for each in set(weights.values())}
        return {name: tensors[each] for name, each in weights.items()}

    @wrap(module, _READ)
    def _(original: Function, folder: str, *exclude_frozen: bool) -> Any:
        check_export(Path(folder))
        weights = saved_weights.read(Path(folder), exclude_frozen=any(exclude_frozen))
        return original(folder, *exclude_frozen) if weights is None else materialized(weights)

    if is_lazy:

        @wrap(module, "to_torch_tensor")
        def _(original: Function, weights: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            return original(dict(weights), *args, **kwargs)  # 0.16.0 overwrites what it is given.

    def convert(original: Function, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        tied = getattr(module, _READ)

        def untied(*arguments: Any) -> dict[str, Any]:
            """safetensors refuses tensors that share memory."""
            found, seen = tied(*arguments), set()
            for name, each in found.items():
                if id(each) in seen:
                    found[name] = each.clone() if hasattr(each, "clone") else copy.copy(each)
                seen.add(id(each))
            return found  # type: ignore[no-any-return]

        with swapped(module, _READ, untied if given.get("safe_serialization") else tied):
            return original(*args, **kwargs)

    wrap(module, exporter_of(module))(convert)


def _stage_0_shapes(engine: Any) -> list[dict[str, Any]]:
    """Returns the names and shapes in each group, which stock records only with ZeRO."""
    wrapper = vars(engine.optimizer)
    groups = wrapper.get("bf16_groups") or wrapper.get("fp16_groups")
    groups = groups or [group["params"] for group in wrapper.get("param_groups", ())]
    names = {each: name for name, each in engine.module.named_parameters()}
    if any(each not in names for group in groups for each in group):
        return []
    return [{names[each]: each.shape for each in group} for group in groups]


def export_any_stage(module: Any) -> None:
    """Makes zero_to_fp32 read every stage, as a module and as the script in a checkpoint."""
    if module.__name__.endswith("zero_to_fp32"):
        use_our_reader(module)
        return
    change_script("deepspeed.utils.zero_to_fp32", _READ, use_our_reader)

    @wrap(module.DeepSpeedEngine, "_save_checkpoint")
    def _(original: Function, engine: Any, folder: str, tag: object, **options: Any) -> Any:
        if engine.zero_optimization():
            return original(engine, folder, tag, **options)
        if engine.optimizer is not None and (shapes := _stage_0_shapes(engine)):
            options["client_state"] = {"param_shapes": shapes, **options.get("client_state", {})}
        result = original(engine, folder, tag, **options)
        if engine.global_rank == 0:
            engine._copy_recovery_script(folder)
        return result

    @wrap(module.DeepSpeedEngine, "_get_zero_frozen_param_attributes")
    def _(original: Function, engine: Any, attribute_of: Function) -> Any:
        """Stage 3 saves no values for a parameter that is neither frozen nor in the optimizer."""
        found = original(engine, attribute_of)
        if engine.zero_optimization_partition_weights():
            trained = {p for group in getattr(engine.optimizer, "fp16_groups", ()) for p in group}
            for name, each in engine.module.named_parameters():
                if trained and each not in trained and name not in found:
                    found[name] = attribute_of(each)
        return found


def _further_names(model: Any) -> dict[str, str]:
    """Maps each further name of a parameter or buffer to its first."""
    firsts = {each: name for name, each in (*model.named_parameters(), *model.named_buffers())}
    every = {"remove_duplicate": False}
    named = (*model.named_parameters(**every), *model.named_buffers(**every))
    return {name: firsts[each] for name, each in named if name != firsts[each]}


def save_every_name(module: Any) -> None:
    """Makes saved weights treat all the names of a tied parameter alike.

    Stage 3 misses a layer's second name in one parent. Leaving out frozen weights misses any.
    """
    engine_class = module.DeepSpeedEngine

    @wrap(engine_class, "_get_shared_params")
    def _(original: Function, engine: Any) -> dict[str, str]:
        return {**original(engine), **_further_names(engine.module)}

    @wrap(engine_class, "_zero3_consolidated_16bit_state_dict")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        if (weights := original(engine, *args, **kwargs)) is not None:
            for name, first in _further_names(engine.module).items():
                if first in weights:
                    weights.setdefault(name, weights[first])
        return weights

    @wrap(engine_class, "module_state_dict")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        weights = original(engine, *args, **kwargs)
        if kwargs.get("exclude_frozen_parameters"):
            for name, first in _further_names(engine.module).items():
                if first not in weights:
                    weights.pop(name, None)
        return weights
