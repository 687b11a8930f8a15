"""Makes each option of init_inference() work, or refuses it by name."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..patching import Function, wrap
from .engine import injects_ours, is_split, modules_of, set_by_user

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def _enabled(quant: dict[str, Any], name: str) -> dict[str, Any]:
    """Returns what the user set in a section of `quant`, or nothing if either is turned off."""
    section = set_by_user(quant.get(name, {}))
    return section if quant.get("enabled", True) and section.get("enabled", True) else {}


def _quant_refusals(quant: dict[str, Any], is_int8: bool) -> Iterator[str]:
    sections = {f"quant.{name}": set_by_user(quant.get(name, {})) for name in ("weight", "qkv")}
    for name, section in {"quant": quant, **sections}.items():
        if is_int8 and not section.get("enabled", True):
            yield f"{name}.enabled is false, but dtype=torch.int8 quantizes every matrix of a layer"
    if _enabled(quant, "activation"):
        yield "quant.activation is not supported: activations stay floats"
    weight = _enabled(quant, "weight")
    if weight.get("quantized_initialization"):
        yield "quant.weight.quantized_initialization is for zero.Init"
    if is_int8 and weight.get("post_init_quant"):
        yield "quant.weight.post_init_quant needs dtype=torch.float16, not torch.int8"
    for name in ("num_bits", "q_type", "q_groups"):
        if name in weight and not is_int8:
            yield f"quant.weight.{name} works only with dtype=torch.int8"
    if (bits := weight.get("num_bits", 8)) not in (4, 8):
        yield f"quant.weight.num_bits is {bits}, but must be 8 or 4"
    if (kind := weight.get("q_type", "symmetric")) != "symmetric":
        yield f"quant.weight.q_type is {getattr(kind, 'value', kind)}, but must be symmetric"
    if (groups := weight.get("q_groups", 1)) < 1:
        yield f"quant.weight.q_groups is {groups}, but must be 1 or more"


def _refusals(model: nn.Module, config: Any, is_ours: bool) -> Iterator[str]:
    """Yields a sentence for each option that would be ignored, though it matters."""
    is_int8, zero = config.dtype == torch.int8, set_by_user(config.zero)
    if config.dtype not in (None, torch.int8, *_FLOATS):
        yield f"dtype is {config.dtype}, but must be float32, float16, bfloat16 or int8"
    if is_int8 and not is_ours:
        yield "dtype=torch.int8 needs replace_with_kernel_inject=True, and layers that it knows"
    yield from _quant_refusals(set_by_user(config.quant), is_int8)
    if any(zero.get(name) for name in ("stage", "offload_param", "offload_optimizer")):
        yield "zero has no effect here: ZeRO-Inference starts from deepspeed.initialize()"
    if any(set_by_user(config.checkpoint_config).values()):
        yield "checkpoint_config has no effect: pass checkpoint or save_mp_checkpoint_path"
    if config.training_mp_size != 1:
        yield "training_mp_size has no effect: a checkpoint's listing says how it is split"
    if is_split(config) and not config.tensor_parallel.enabled:
        yield "tensor_parallel.enabled is false, but tp_size is more than 1"
    if is_ours and not config.triangular_masking and _has_causal_layers(model):
        yield "triangular_masking is false, but the model's own masks decide what a token sees"
    if not config.checkpoint and any(each.is_meta for each in model.parameters()):
        yield "the model's weights are on the meta device, so it needs checkpoint"


def _has_causal_layers(model: nn.Module) -> bool:
    from ...inference.registry import family_of_layer

    return any(each.is_causal for each in filter(None, map(family_of_layer, model.modules())))


def _start(initialize: Function, engine: Any, model: Any, given: Any) -> None:
    from . import quantization, weights

    modules, is_ours = modules_of(model), injects_ours(model, given)
    if refusals := [*_refusals(modules, given, is_ours)]:
        raise ValueError(f"init_inference() cannot do as asked: {'; '.join(refusals)}.")
    config = copy.copy(given)
    with ExitStack() as stack:
        # DeepSpeed's own tensor parallelism reads and writes files a shard at a time.
        if is_ours or not (is_split(given) or given.injection_policy):
            config.checkpoint = config.save_mp_checkpoint_path = None
            if given.checkpoint:
                stack.enter_context(weights.loaded(modules, given.checkpoint, given.base_dir))
            if given.save_mp_checkpoint_path:
                weights.save(modules, given.save_mp_checkpoint_path)
        initialize(engine, model, config)
    if forms := _enabled(set_by_user(given.quant), "weight").get("post_init_quant"):
        quantization.quantize_in_groups(modules, forms)


def heed_every_option(module: ModuleType) -> None:
    @wrap(module.InferenceEngine, "__init__")
    def _(original: Function, engine: Any, model: Any, config: Any) -> None:
        _start(original, engine, model, config)

    @wrap(module.InferenceEngine, "_convert_to_dtype")
    def _(original: Function, engine: Any, config: Any) -> None:
        from ...inference.precision import convert

        convert(modules_of(engine.module), config.dtype)
