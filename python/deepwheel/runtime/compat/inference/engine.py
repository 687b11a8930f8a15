"""Makes init_inference() inject our layers."""

from __future__ import annotations

import copy
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ... import ops
from ...inference.caller import warn_caller
from ..patching import Function, overridden, wrap

OP = "transformer_inference"


def allow_cpu_fp16(module: ModuleType) -> None:
    """Allows float16 on any CPU.

    DeepSpeed refuses it on a processor without float16 arithmetic, which our kernels do not need.
    """

    @wrap(module.CPU_Accelerator, "is_fp16_supported")
    def _(original: Function, accelerator: object) -> bool:
        return True

    @wrap(module.CPU_Accelerator, "supported_dtypes")
    def _(original: Function, accelerator: object) -> list[torch.dtype]:
        return list(dict.fromkeys([*original(accelerator), torch.float16]))


def modules_of(model: object) -> nn.Module:
    """Returns the model, or one module that holds those of a pipeline, such as diffusers has."""
    if isinstance(model, nn.Module):
        return model
    return nn.ModuleDict(
        {k: v for k, v in getattr(model, "__dict__", {}).items() if isinstance(v, nn.Module)}
    )


def set_by_user(section: Any) -> dict[str, Any]:
    """Returns what the user set in a section of the config, with pydantic 1 or 2."""
    if isinstance(section, dict):
        return section
    names = getattr(section, "model_fields_set", None)
    return {
        name: getattr(section, name)
        for name in (section.__fields_set__ if names is None else names)
    }


def is_split(config: Any) -> bool:
    """Whether the config asks for tensor parallelism."""
    parallel = config.tensor_parallel
    if parallel.mpu:
        return bool(torch.distributed.get_world_size(parallel.mpu.get_model_parallel_group()) > 1)
    return bool(parallel.tp_size > 1)


def injects_ours(model: object, config: Any) -> bool:
    """Whether the layers will be ours. DeepSpeed splits by itself a model that has none."""
    from ...inference.models import known_layers

    is_asked = config.replace_with_kernel_inject and not config.injection_policy
    is_possible = OP in ops.SUPPLIED and (not is_split(config) or known_layers(modules_of(model)))
    return bool(is_asked and is_possible)


def _inject(engine: Any, dtype: torch.dtype | None, group: Any, mark: type) -> None:
    """Runs once the process groups are made, and before the move to a GPU."""
    from ...inference import models, precision, projection, rounding, sharding

    model = modules_of(engine.module)
    if models.inject(model, mark):
        model.requires_grad_(False).eval()
    if is_split(engine._config):
        sharding.shard(model, group or engine.mp_group)
    if dtype == torch.int8:  # This comes first, so that no matrix is copied as float16.
        given = set_by_user(engine._config.quant.weight)
        bits = given.get("num_bits", rounding.DEFAULT_BITS)
        models.quantize(model, rounding.Scheme(bits, given.get("q_groups", 0)))
    if dtype:
        precision.convert(model, torch.float16 if dtype == torch.int8 else dtype)
    projection.arrange(model)


def _start(initialize: Function, engine: Any, model: Any, given: Any, mark: type) -> None:
    from ...inference.models import known_layers
    from ...inference.registry import families

    ops.load(OP)
    if not known_layers(modules_of(model)):
        names = ", ".join(sorted(each.name for each in families()))
        limit = (
            f"deepwheel injects kernels into the layers of {names}. {type(model).__name__} has none"
        )
        if given.dtype == torch.int8:
            raise ValueError(f"{limit} to quantize. Choose a dtype other than int8.")
        warn_caller(f"{limit}. It runs as it is, and no faster.")

    # DeepSpeed's CUDA graph would replay a whole forward with a stale KV cache. Ours needs no flag.
    config, group = copy.copy(given), given.tensor_parallel.tp_group
    config.enable_cuda_graph = False
    config.dtype = torch.float16 if given.dtype == torch.int8 else given.dtype
    with overridden(
        engine,
        _convert_to_dtype=lambda config: None,
        remove_mask_prepare_for_bloom=lambda: None,
        _apply_injection_policy=lambda config: _inject(engine, given.dtype, group, mark),
    ):
        initialize(engine, model, config)
    config.dtype = given.dtype
    # There is no cache to reset. This does nothing when called, and its pickle names no library.
    vars(model)["reset_cache"] = type(None)
    if hasattr(model, "generate"):
        engine.generate = model.generate  # without DeepSpeed's limits on beams and length


def inject_our_layers(module: ModuleType) -> None:
    """Makes kernel injection use our layers. DeepSpeed's ignore many of a model's settings."""
    mark = module.DeepSpeedTransformerInference

    @wrap(module.InferenceEngine, "__init__")
    def _(original: Function, engine: Any, model: Any, config: Any) -> None:
        if injects_ours(model, config):
            _start(original, engine, model, config, mark)
            return
        if OP in ops.SUPPLIED and config.replace_with_kernel_inject and not config.injection_policy:
            warn_caller(
                f"{type(model).__name__} has no layers that deepwheel injects kernels into. "
                "DeepSpeed's automatic tensor parallelism splits it."
            )
            config = copy.copy(config)
            config.replace_with_kernel_inject = False
        original(engine, model, config)

    @wrap(module.InferenceEngine, "destroy")
    def _(original: Function, engine: Any) -> None:
        # Only DeepSpeed's own layers make a workspace. Old releases do not expose it.
        if getattr(mark, "workspace", mark.layer_id or None) is not None:
            original(engine)

    def injection_report(engine: Any) -> Any:
        """Returns what was injected into the model, and why the rest was not. Print it."""
        from ...inference.report import report_on

        return report_on(modules_of(engine.module))

    module.InferenceEngine.injection_report = injection_report


def pass_for_the_model(module: ModuleType) -> None:
    """Gives an engine its model's attributes, such as `device` and `generation_config`."""

    @wrap(module.InferenceEngine, "__getattr__")
    def _(original: Function, engine: Any, name: str) -> Any:
        try:
            return original(engine, name)
        except AttributeError:
            if name.startswith("__") or name == "module":
                raise
            return getattr(engine.module, name)
