"""Makes a pipeline, and `no_sync()`, train to the weights that one plain model would."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ..patching import Function, swapped, wrap


def divide_unsynced_loss(module: Any) -> None:
    """Divides the loss by the number of accumulated batches even if gradients are not reduced."""
    signature = inspect.signature(module.DeepSpeedEngine.backward)

    @wrap(module.DeepSpeedEngine, "backward")
    def backward(original: Function, self: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        if self.inside_no_sync_ctxt or not self.enable_backward_allreduce:
            asked = signature.bind(self, loss, *args, **kwargs).arguments.get("scale_wrt_gas", True)
            if asked if self.scale_wrt_gas is None else self.scale_wrt_gas:
                loss = loss.float() / self.gradient_accumulation_steps()
        return original(self, loss, *args, **kwargs)


def own_the_backward(module: Any) -> None:
    """Tells the engine's hooks that an early stage's backward pass is the engine's own."""

    @wrap(module.PipelineEngine, "_exec_backward_pass")
    def backward(original: Function, self: Any, buffer_id: int) -> None:
        with swapped(self, "_running_engine_backward", True):
            original(self, buffer_id)

    # The schedule calls the functions in this table, not the engine's attributes.
    engine = module.PipelineEngine
    engine._INSTRUCTION_MAP[module.schedule.BackwardPass] = engine._exec_backward_pass


def clip_all_stages(module: Any) -> None:
    """In float32 without ZeRO, clips by the norm of every stage's gradients."""

    @wrap(module.PipelineEngine, "clip_fp32_gradients")
    def clip(original: Function, self: Any) -> Any:
        if self.num_stages == 1 or self.is_model_parallel or self.has_moe_layers:
            return original(self)
        trained = [each for each in self.module.parameters() if each.grad is not None]
        squares = torch.zeros((), device=self.device)
        for each in trained:
            if not getattr(each, "ds_pipe_replicated", False):  # A tied weight counts once.
                squares += each.grad.float().norm().square()
        module.dist.all_reduce(squares, group=self.grid.get_pipe_parallel_group())
        factor = (self.gradient_clipping() / (squares.sqrt() + 1e-6)).clamp(max=1)
        for each in trained:
            each.grad.mul_(factor)
        return squares.sqrt()


def evaluate_as_many(module: Any) -> None:
    """Makes `eval_batch` run as many batches as it divides by."""
    signature = inspect.signature(module.PipelineEngine.eval_batch)

    @wrap(module.PipelineEngine, "eval_batch")
    def evaluate(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        count = signature.bind(self, *args, **kwargs).arguments.get("num_micro_batches")
        with swapped(self, "micro_batches", count or self.micro_batches):
            return original(self, *args, **kwargs)


def train_first_segment(module: Any) -> None:
    """Asks for the inputs' gradients whenever the module checkpoints, whoever told it to.

    Reentrant checkpointing runs no backward pass for a segment whose inputs need none.
    """

    @wrap(module.PipelineEngine, "train_batch")
    def train(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
        layers, plain = self.module, module.ds_checkpointing.non_reentrant_checkpoint
        self._config.pipeline.update(
            activation_checkpoint_interval=layers.activation_checkpoint_interval,
            use_reentrant=layers.activation_checkpoint_func is not plain,
        )
        return original(self, *args, **kwargs)
