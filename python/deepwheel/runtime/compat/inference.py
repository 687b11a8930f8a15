"""Makes init_inference() inject our layers, and prevents silent errors in DeepSpeed's own."""

from __future__ import annotations

import copy
import inspect
import warnings
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import torch

from .. import ops
from .patching import Function, wrap

_OP = "transformer_inference"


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


def _needs_deepspeeds_layers(config: Any) -> str:
    """Returns the name of a setting that only DeepSpeed's own layers support, if any."""
    parallel = config.tensor_parallel
    settings = {
        "tensor parallelism": parallel.tp_size > 1
        or (
            parallel.mpu
            and torch.distributed.get_world_size(parallel.mpu.get_model_parallel_group()) > 1
        ),
        "checkpoint": config.checkpoint,
        "save_mp_checkpoint_path": config.save_mp_checkpoint_path,
    }
    return next((name for name, value in settings.items() if value), "")


def _start(
    initialize: Function, engine: Any, model: torch.nn.Module, given: Any, mark: Any
) -> None:
    from ..inference.models import fusable_layers, inject, sparing_half_weights

    ops.load(_OP)
    is_fusable, is_int8 = bool(fusable_layers(model)), given.dtype == torch.int8
    name = type(model).__name__
    limit = f"deepwheel injects kernels into GPT-2 and Llama layers, and {name} has none"
    if is_int8 and not is_fusable:
        raise ValueError(f"{limit} to quantize. Choose a dtype other than int8.")

    # DeepSpeed's CUDA graph would replay a whole forward with a stale KV cache. Our layers capture
    # their own graphs.
    config = copy.copy(given)
    config.replace_with_kernel_inject = config.enable_cuda_graph = False
    if is_int8:  # before the move to the GPU, where the larger weights may not fit
        config.dtype = torch.float16
        inject(model.half(), mark, int8=True)
    with sparing_half_weights(model) if config.dtype == torch.float32 else nullcontext():
        initialize(engine, model, config)
    config.replace_with_kernel_inject, config.dtype = True, given.dtype

    if is_fusable:
        inject(model, mark)
    else:
        warnings.warn(f"{limit}. It runs as it is, and no faster.", stacklevel=5)
    vars(model)["reset_cache"] = mark.reset_cache
    if hasattr(model, "generate"):
        engine.generate = model.generate  # without DeepSpeed's limits on beams and length


def inject_our_layers(module: ModuleType) -> None:
    """Makes kernel injection use our layers, unless a setting needs DeepSpeed's.

    DeepSpeed's layers ignore the KV cache that they are given, and break on transformers 5.
    """
    mark = module.DeepSpeedTransformerInference

    @wrap(module.InferenceEngine, "__init__")
    def _(original: Function, engine: Any, model: Any, config: Any) -> None:
        is_asked = config.replace_with_kernel_inject and not config.injection_policy
        if not is_asked or _OP not in ops.SUPPLIED or not isinstance(model, torch.nn.Module):
            original(engine, model, config)
        elif setting := _needs_deepspeeds_layers(config):
            warnings.warn(
                f"With {setting}, DeepSpeed's own layers are injected. They ignore some of a "
                "model's settings, such as rope_scaling. Compare their output with the plain "
                "model's.",
                stacklevel=4,
            )
            original(engine, model, config)
        else:
            _start(original, engine, model, config, mark)

    @wrap(module.InferenceEngine, "destroy")
    def _(original: Function, engine: Any) -> None:
        # Only DeepSpeed's own layers make a workspace. Old releases do not expose it.
        if getattr(mark, "workspace", mark.layer_id or None) is not None:
            original(engine)


def follow_the_cache(module: ModuleType) -> None:
    """Makes DeepSpeed's own layers use the caller's KV cache, and refuse a transformers Cache.

    Without it, they use their last keys and values, whichever cache the caller passes.
    """
    compute = inspect.signature(module.DeepSpeedSelfAttention.compute_attention)
    if "layer_past" not in compute.parameters:
        raise LookupError("compute_attention has no layer_past")
    if _OP not in ops.SUPPLIED:
        return

    @wrap(module.DeepSpeedTransformerInference, "forward")
    def _(original: Function, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if any(hasattr(each, "get_seq_length") for each in (*args, *kwargs.values())):
            raise TypeError(
                "DeepSpeed's own inference layers cannot use a transformers Cache. Call "
                "init_inference() without tensor parallelism or a checkpoint to get deepwheel's, "
                "or set replace_with_kernel_inject=False."
            )
        if kwargs.keys() & {"layer_past", "past_key_value"}:
            layer.layer_past = None  # The caller keeps the cache, so None starts a new sequence.
        return original(layer, *args, **kwargs)

    @wrap(module.DeepSpeedSelfAttention, "compute_attention")
    def _(original: Function, attention: Any, *args: Any, **kwargs: Any) -> Any:
        from ..ops.inference.context import follow

        past = compute.bind(attention, *args, **kwargs).arguments["layer_past"]
        follow(attention.config.layer_id, past)
        return original(attention, *args, **kwargs)
