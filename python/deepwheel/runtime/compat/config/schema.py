"""Finds the keys that this release reads, and their types, in DeepSpeed's own code.

A section is described by a pydantic model, by constants with their defaults, or by a signature.
The tables here say only where to look.
"""

from __future__ import annotations

import enum
import functools
import importlib
import inspect
import re
import typing
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Union

import torch

from .values import Kind, Setting


@dataclass(frozen=True)
class Section:
    keys: dict[str, Union[Setting, Section]] = field(default_factory=dict)  # noqa: UP007
    # A pydantic model refuses other keys. Most take "auto" for the default.
    is_model: bool = False
    takes_auto: bool = False
    # Its keys may be at any depth, and it may have others that DeepSpeed passes on.
    is_loose: bool = False


# The models of each section. The first that this release has is used.
_MODELS = {
    "zero_optimization": "runtime.zero.config.DeepSpeedZeroConfig",
    "fp16": "runtime.precision_config.DeepSpeedFP16Config",
    "bf16": "runtime.precision_config.DeepSpeedBF16Config",
    "comms_logger": "comm.config.CommsLoggerConfig",
    "compile": "compile.config.CompileConfig runtime.compiler.CompileConfig",
    "hybrid_engine": "runtime.config.HybridEngineConfig",
    "quantization": "runtime.quantization.config.DeepSpeedQuantizationConfig",
    "tensor_parallel": "runtime.tensor_parallel.config.TPTrainingConfig",
    "weight_quantization": "inference.config.WeightQuantConfig",
}
# The sections of runtime.constants, with a pattern for the names of their keys.
_SHARED_CONSTANTS = {
    "fp16": "FP16_",
    "bf16": "BFLOAT16_(?!OLD)|CHECK_OVERFLOW",
    "amp": "AMP_",
    "checkpoint": "CHECKPOINT_TAG|(LOAD_)?UNIVERSAL_|USE_NODE_LOCAL",
    "data_types": "(GRAD_ACCUM|PARAM|BUFFER)_DTYPE|KEEP_IN_FP32",
    "eigenvalue": "EIGENVALUE_",
    "progressive_layer_drop": "PLD_",
    "sparse_attention": "SPARSE_(?!GRADIENTS|ATTENTION$)",
    "torch_autocast": "TORCH_AUTOCAST_",
}
_OWN_CONSTANTS = {
    "activation_checkpointing": ("runtime.activation_checkpointing.config", "ACT_CHKPT_"),
    "aio": ("runtime.swap_tensor.constants", "AIO_"),
    "flops_profiler": ("profiling.constants", "FLOPS_PROFILER_"),
}
_LOOSE_CONSTANTS = {
    "autotuning": "autotuning.constants",
    "compression_training": "compression.constants",
    "curriculum_learning": "runtime.data_pipeline.constants",
    "data_efficiency": "runtime.data_pipeline.constants",
    "elasticity": "elasticity.constants",
    "nebula": "nebula.constants",
}
# DeepSpeed gives these no default, and so no type.
_COUNTS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    *("sequence_parallel_size", "data_parallel_size"),
)
_ADAM = "ops.adam.FusedAdam ops.adam.DeepSpeedCPUAdam"
_OPTIMIZERS = {
    "adagrad": "ops.adagrad.DeepSpeedCPUAdagrad",
    "lamb": "ops.lamb.FusedLamb",
    "lion": "ops.lion.FusedLion ops.lion.DeepSpeedCPULion",
}
_KINDS = {bool: Kind.TRUTH, int: Kind.WHOLE, float: Kind.NUMBER, str: Kind.TEXT, Path: Kind.PATH}
_DTYPES = ("fp16", "bf16", "fp32", "float16", "bfloat16", "float32", "half", "float", "int8")


def _names_in(module: str) -> Mapping[str, Any]:
    try:
        return vars(importlib.import_module(f"deepspeed.{module}"))
    except ModuleNotFoundError:  # It belongs to other releases.
        return {}


def _find(places: str) -> list[Any]:
    """Returns those of DeepSpeed's objects at these dotted places that this release has."""
    found = (_names_in(each.rpartition(".")[0]).get(each.split(".")[-1]) for each in places.split())
    return [each for each in found if each is not None]


def _by_name(key: str) -> Setting | None:
    if key.endswith(("_path", "_dir", "_file")):
        return Setting(Kind.PATH)
    return Setting(Kind.TEXT, choices=_DTYPES) if key.endswith("dtype") else None


def _by_default(key: str, default: object) -> Setting:
    if isinstance(default, bool):
        kind = Kind.TRUTH
    elif named := _by_name(key):
        return named
    elif isinstance(default, (int, float)):
        kind = Kind.NUMBER  # A whole default, such as weight_decay=0, does not rule out fractions.
    elif isinstance(default, (list, tuple)):
        kind = Kind.NUMBERS if default and isinstance(default[0], (int, float)) else Kind.TEXT
    else:
        kind = Kind.TEXT if isinstance(default, str) and default != "auto" else Kind.UNKNOWN
    return Setting(kind, default)


def _by_annotation(key: str, annotation: Any, default: object) -> Setting | Section:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return Setting(Kind.TEXT, default, tuple(map(str, members)))
    is_union = origin is not None and "Union" in repr(origin)
    types = [each for each in (members if is_union else [annotation]) if each is not type(None)]
    for each in types:
        if hasattr(each, "model_fields") or hasattr(each, "__fields__"):
            return of_model(each)
    if types == [bool]:
        return Setting(Kind.TRUTH, default)
    if named := _by_name(key):
        return named
    if len(types) > 1:
        return Setting(Kind.UNKNOWN if int in types else Kind.TEXT, default)
    bases = getattr(types[0], "__mro__", ())
    if enum.Enum in bases and str in bases:
        return Setting(Kind.TEXT, default, tuple(member.value for member in types[0]))
    return Setting(next((_KINDS[each] for each in bases if each in _KINDS), Kind.TEXT), default)


def of_model(model: Any) -> Section:
    """Describes a model of pydantic 1 or 2."""
    keys = {}
    for name, about in (getattr(model, "model_fields", None) or model.__fields__).items():
        annotation = getattr(about, "outer_type_", None) or about.annotation
        keys[name] = keys[about.alias or name] = _by_annotation(name, annotation, about.default)
    takes_auto = hasattr(model, "_deprecated_fields_check")
    return Section(keys, is_model=True, takes_auto=takes_auto)


def _of_constants(names: Mapping[str, Any], pattern: str) -> dict[str, Setting | Section]:
    """Describes the keys that constants such as FP16_ENABLED and FP16_ENABLED_DEFAULT declare."""
    keys: dict[str, Setting | Section] = {}
    # Several constants can name one key, so those with a default come last.
    for name in sorted(names, key=lambda name: f"{name}_DEFAULT" in names):
        key = names[name]
        is_key = name.isupper() and isinstance(key, str) and key.isidentifier()
        if is_key and re.match(pattern, name) and not name.endswith("_DEFAULT"):
            keys[key] = _by_default(key, names.get(f"{name}_DEFAULT"))
    return keys


def _of_signatures(classes: Iterable[Any]) -> dict[str, Setting | Section]:
    keys: dict[str, Setting | Section] = {}
    for each in classes:
        for name, about in inspect.signature(each).parameters.items():
            setting = _by_default(name, about.default)
            if setting.kind is Kind.UNKNOWN and about.annotation in (int, float):
                setting = Setting(Kind.NUMBER, about.annotation())
            elif setting.kind is Kind.UNKNOWN and about.annotation is bool:
                setting = Setting(Kind.TRUTH)
            keys.setdefault(name, setting)
    return keys


def _classes_in(names: Mapping[str, Any], method: str) -> dict[str, Any]:
    return {name: x for name, x in names.items() if isinstance(x, type) and hasattr(x, method)}


@functools.cache
def _types(section: str) -> dict[str, Any]:
    """Returns the classes that the "optimizer" or "scheduler" section can name as its type."""
    if section == "scheduler":
        names = {**vars(torch.optim.lr_scheduler), **_names_in("runtime.lr_schedules")}
        return _classes_in(names, "get_last_lr")
    return _classes_in(vars(torch.optim), "add_param_group")


@functools.cache
def params_of(section: str, name: str) -> Section:
    """Describes the params of an optimizer or a scheduler of this type."""
    name = name.strip().lower()
    classes = [each for key, each in _types(section).items() if key.lower() == name]
    if section == "optimizer" and name in _names_in("runtime.config")["DEEPSPEED_OPTIMIZERS"]:
        classes = [*_find(_OPTIMIZERS.get(name, _ADAM)), *classes]
    keys = _of_signatures(classes)
    for given_by_the_engine in ("params", "model_params", "optimizer", "adamw_mode"):
        keys.pop(given_by_the_engine, None)
    if "adam_w_mode" in keys:
        keys["torch_adam"] = Setting(Kind.TRUTH)
    if "warmup_type" in keys:
        known = _of_constants(_names_in("runtime.lr_schedules"), r"WARMUP_\w+_RATE")
        keys["warmup_type"] = Setting(Kind.TEXT, choices=tuple(known))
    return Section(keys, is_loose=True)


def _checkpoint_keys(shared: Mapping[str, Any]) -> dict[str, Setting | Section]:
    own = _names_in("runtime.model_checkpointing.constants")
    keys = _of_constants(own, "CHECKPOINT_SERIALIZATION")
    keys["parallel_write"] = Section(_of_constants(shared, "CHECKPOINT_PARALLEL_WRITE_"))
    if own:
        keys["writer"] = Section(_of_constants(own, "CHECKPOINT_(WRITER_|IO_|DATA_)"))
    return keys


def _sections(shared: Mapping[str, Any]) -> dict[str, Section]:
    found = {name: Section(_of_constants(shared, x)) for name, x in _SHARED_CONSTANTS.items()}
    found["checkpoint"].keys.update(_checkpoint_keys(shared))
    for name, (module, pattern) in _OWN_CONSTANTS.items():
        found[name] = Section(_of_constants(_names_in(module), pattern))
    for name, module in _LOOSE_CONSTANTS.items():
        found[name] = Section(_of_constants(_names_in(module), ""), is_loose=True)
    for name, places in _MODELS.items():
        for model in map(of_model, _find(places)[:1]):
            found[name] = replace(model, keys={**found.get(name, model).keys, **model.keys})
    found["bfloat16"] = found["bf16"]
    for model in _find("utils.config.DeepSpeedThroughputTimerConfig"):
        found["timers"] = Section({"throughput": of_model(model)})
    experts = _of_signatures(_find("module_inject.auto_ep_config.AutoEPConfig"))
    found["expert_parallel"] = Section(experts)
    pipeline = {"use_reentrant": True, **_names_in("runtime.config")["get_pipeline_config"]({})}
    found["pipeline"] = Section({key: _by_default(key, each) for key, each in pipeline.items()})
    for name in ("optimizer", "scheduler"):
        kind = Setting(Kind.TEXT, choices=tuple(_types(name)))
        found[name] = Section({"type": kind, "params": Section(is_loose=True)})
    found["optimizer"].keys.update(_of_constants(shared, "LEGACY_FUSION"))
    return {name: section for name, section in found.items() if section.keys}


@functools.cache
def training() -> Section:
    """Describes the config of initialize(). The params of its optimizer and scheduler are empty."""
    shared = _names_in("runtime.constants")
    nested = "|".join([*_SHARED_CONSTANTS.values(), "CHECKPOINT_", "LEGACY_FUSION"])
    top = "|".join(name for name in shared if f"{name}_DEFAULT" in shared)
    keys = _of_constants(shared, f"(?!{nested})({top})$")
    keys.update(dict.fromkeys(_COUNTS, Setting(Kind.WHOLE)))
    keys.update(steps_per_print=Setting(Kind.NUMBER), deterministic_mode=Setting(Kind.TRUTH))
    keys.update(of_model(*_find("monitor.config.DeepSpeedMonitorConfig")).keys)
    keys.update(_sections(shared))
    return Section(keys)


def communication_types() -> dict[str, str]:
    """Maps each usual name of a type to this release's name for it. Old ones have "bfp16"."""
    parser = _names_in("runtime.config")["get_communication_data_type"]
    brain = "bfp16" if "bfp16" in parser.__code__.co_consts else "bf16"
    names = dict.fromkeys(("bf16", "bfp16", "bfloat16"), brain)
    return {**names, "float16": "fp16", "float32": "fp32"}


@functools.cache
def inference() -> Section:
    """Describes the config of init_inference()."""
    section = of_model(*_find("inference.config.DeepSpeedInferenceConfig"))
    section.keys["checkpoint"] = Setting(Kind.PATH)
    return section
