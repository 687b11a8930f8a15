"""Fixes for training without ZeRO's own optimizer, in float32 and in bfloat16."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor

from ..hook import is_release
from ..patching import Function, overridden, replace, wrap


def clip_down(module: Any) -> None:
    """Clips float32 gradients. Stock takes the larger of 1 and the factor, and so enlarges them."""

    @wrap(module.DeepSpeedEngine, "clip_fp32_gradients")
    def _(original: Function, engine: Any) -> None:
        params = [each for each in engine.module.parameters() if each.grad is not None]
        limit = engine.gradient_clipping()
        # With a limit of 0 stock only measures the norm, over all the ranks that share the model.
        norm = module.clip_grad_norm_(parameters=params, max_norm=0.0, mpu=engine.mpu)
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for each in params:
            each.grad.mul_(factor)


def name_the_device(module: Any) -> None:
    """Puts the float16 optimizer's mask on the device by its name. The CPU has no number."""

    @wrap(module.FP16_Optimizer, "_get_norm_mask_idx")
    def _(original: Function, wrapper: Any, group: list[Tensor]) -> Any:
        accelerator = module.get_accelerator()
        with overridden(accelerator, current_device=lambda: group[0].device):
            return original(wrapper, group)


def accept_zero_norm(module: Any) -> None:
    """Lets the bfloat16 optimizer step on a loss of zero. Stock requires a positive norm."""

    @wrap(module, "get_global_norm_of_tensors")
    def _(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) + torch.finfo(torch.float32).tiny


def reduce_the_sums(module: Any) -> None:
    """Averages the bfloat16 optimizer's float32 sums over the ranks, not the last gradients."""

    @wrap(module.DeepSpeedEngine, "buffered_allreduce_fallback")
    def _(
        original: Function, engine: Any, grads: list[Tensor] | None = None, **options: Any
    ) -> Any:
        if grads is None and isinstance(engine.optimizer, module.BF16_Optimizer):
            grads = engine.optimizer.get_grads_for_reduction()
        return original(engine, grads, **options)


def sum_before_reducing(module: Any) -> None:
    """Adds the last batch to the bfloat16 optimizer's sums before the ranks average them."""

    @wrap(module.DeepSpeedEngine, "_backward_epilogue")
    def _(original: Function, engine: Any) -> Any:
        wrapper = engine.optimizer
        if not isinstance(wrapper, module.BF16_Optimizer):
            return original(engine)
        wrapper.backward_epilogue()
        with overridden(wrapper, backward_epilogue=lambda: None):
            return original(engine)


def tell_wrappers_apart(module: Any) -> None:
    """Lets the engine choose its bfloat16 optimizer, whose name stock also gives to another."""
    replace(module, DDP_BFLOAT16="bf16 without partitions")
    # The engine asks for these, which that optimizer lacks since nothing could reach it.
    kind = module.BF16_Optimizer
    kind.custom_loss_scaler, kind.torch_autocast_gradscaler = False, None
    kind.scale_if_loss = lambda wrapper, loss: loss


def accumulate_in_float32(module: Any) -> None:
    """Trains under ZeRO-1 where only that can sum 16-bit gradients in float32.

    The result is the same, and for bfloat16 so is the optimizer that older releases used.
    """
    has_bfloat16_sums = is_release("<0.17.6")

    @wrap(module.DeepSpeedEngine, "_configure_with_arguments")
    def _(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        weights, sums = engine.get_data_types()
        is_missing = weights == torch.float16 or not has_bfloat16_sums
        if weights != sums == torch.float32 and is_missing and not engine.zero_optimization():
            config = engine._config
            config.zero_config.stage = config.zero_optimization_stage = module.ZeroStageEnum(1)
            config.zero_enabled = config.zero_allow_untested_optimizer = True


def save_bfloat16_state(module: Any) -> None:
    """Saves and loads the optimizer of bfloat16 training without ZeRO, as for float16."""
    kind = module.DeepSpeedEngine

    def as_float16(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        wrapper = engine.optimizer
        if not isinstance(wrapper, (module.FP16_Optimizer, module.FP16_UnfusedOptimizer)):
            return original(engine, *args, **kwargs)
        load = wrapper.load_state_dict

        def load_if_saved(saved: Any, **options: Any) -> None:
            if saved is None:
                logging.getLogger("DeepSpeed").warning(
                    "Stock DeepSpeed left the optimizer's state out of this checkpoint, so the "
                    "optimizer starts afresh from its weights."
                )
            else:
                load(saved, **options)

        with (
            overridden(engine, bfloat16_enabled=lambda: False, fp16_enabled=lambda: True),
            overridden(wrapper, load_state_dict=load_if_saved),
        ):
            return original(engine, *args, **kwargs)

    wrap(kind, "_save_checkpoint")(as_float16)
    wrap(kind, "load_checkpoint")(as_float16)
