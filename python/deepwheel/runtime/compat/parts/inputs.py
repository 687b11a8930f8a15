"""Fixes the way that batches reach the model."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ..patching import Function, wrap


def _then_next_epoch(batches: Iterator[Any], sampler: Any) -> Iterator[Any]:
    # Only a whole pass counts, so one rank may peek at a batch and stay in step with the others.
    yield from batches
    sampler.set_epoch(sampler.epoch + 1)


def reshuffle(module: Any) -> None:
    """Shuffles each epoch anew. A sampler that the caller passed stays the caller's to advance."""
    loader = module.DeepSpeedDataLoader
    signature = inspect.signature(loader.__init__)

    @wrap(loader, "__init__")
    def construct(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given = signature.bind(self, *args, **kwargs).arguments.get("data_sampler")
        self._reshuffles = given is None and isinstance(
            self.data_sampler, module.DistributedSampler
        )

    @wrap(loader, "_create_dataloader")
    def start(original: Function, self: Any) -> Any:
        result = original(self)
        if getattr(self, "_reshuffles", False):
            self.data = _then_next_epoch(self.data, self.data_sampler)
        return result


def keep_integers(module: Any) -> None:
    """Makes `fp16.auto_cast` cast only floating-point inputs."""

    @wrap(module.DeepSpeedEngine, "_cast_inputs_half")
    def cast(original: Function, self: Any, inputs: Any) -> Any:
        if isinstance(inputs, torch.Tensor) and not inputs.is_floating_point():
            return inputs
        return original(self, inputs)
