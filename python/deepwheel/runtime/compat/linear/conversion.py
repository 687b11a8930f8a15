"""Turns the plain weights of a transformers model into LoRA or quantized layers."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from deepspeed.linear.optimized_linear import LoRAOptimizedLinear
from deepspeed.linear.quantization import QuantizedLinear
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import Tensor, nn

from . import experts, plain, targets, views
from .targets import Site
from .unmerged import Parts, Reader
from .weights import Layout


class _Base(NamedTuple):
    """A weight in its final form."""

    weight: nn.Parameter
    layout: Layout
    saved: Parts | None  # for its adapter


class Conversion:
    """The conversion of one model, which starts while it loads."""

    def __init__(self, lora: Any, quantization: Any, reader: Reader | None) -> None:
        self._lora, self._quantization, self._reader = lora, quantization, reader
        self._model: Any = None
        self._expected: dict[tuple[nn.Module, str], str] = {}
        self._bases: dict[tuple[nn.Module, str], _Base] = {}

    def _saved_parts(self, name: str, values: Tensor) -> Parts | None:
        parts = self._reader.parts_of(values, name, self._model) if self._reader else None
        if not parts or parts.rank in (None, self._lora and self._lora.lora_r):
            return parts
        if self._quantization is None:
            return None  # The merged floats are the tuned model.
        raise ValueError(
            f"This model was saved with LoRA adapters of rank {parts.rank}, and quantizing its "
            "merged weights would round most of that training away. Give Init a "
            f"LoRAConfig(lora_r={parts.rank}), or delete {self._reader.path} to accept the loss."  # type: ignore[union-attr]
        )

    def _base(self, name: str, values: Tensor) -> _Base:
        shards = self._lora.base_weight_sharding if self._lora else 1
        layout = Layout(tuple(values.shape), values.dtype, self._quantization, shards)
        has_zero = None
        if parts := self._saved_parts(name, values):
            values, has_zero = parts.base_for(layout).to(values.device), parts.note.get("has_zero")
            parts = parts._replace(weight=values.new_empty(0))
        return _Base(layout.parameter(layout.share_of(values), has_zero), layout, parts)

    def _saved_as_new(self) -> set[str]:
        return self._reader.exceptions(self._model, bool(self._lora)) if self._reader else set()

    def expect(self, model: Any) -> None:
        """Marks the weights that shrink() converts. The output head waits, since it may be tied."""
        self._model = model
        head, new = model.get_output_embeddings(), self._saved_as_new()
        self._expected = {
            (site.module, site.parameter): name
            for name, site in targets.choose(model, self._lora).items()
            if site.module is not head and site.key(name) not in new
        }

    def shrink(self, module: nn.Module, parameter: str, value: Any) -> Any:
        """Quantizes or shards a weight as transformers 5 sets it, before the next is read."""
        is_loaded = getattr(value, "_is_hf_initialized", False) and not value.is_meta
        if not is_loaded or (name := self._expected.pop((module, parameter), None)) is None:
            return None
        tied = (each for each in self._bases.values() if each.weight is value)
        base = self._bases[module, parameter] = next(tied, None) or self._base(name, value.data)
        base.weight._is_hf_initialized = True  # type: ignore[attr-defined]
        return base.weight

    def _layer(self, site: Site, base: _Base) -> nn.Module:
        shape, dtype, *_ = base.layout
        outputs, inputs = shape[:-3:-1] if site.is_transposed else shape[-2:]
        bias = None if site.is_stack else site.module.bias
        with torch.device("meta"):
            if self._lora is not None:
                kind = experts.LoRAExperts if site.is_stack else LoRAOptimizedLinear
                configs = self._lora, self._quantization
                layer = kind(inputs, outputs, bias is not None, *configs, None, dtype, nn.Linear)
            elif site.is_stack:
                layer = experts.QuantizedExperts(self._quantization, dtype)
            else:
                layer = QuantizedLinear(inputs, outputs, False, self._quantization, dtype)
        layer.weight, layer.device = base.weight, base.weight.device
        if site.is_stack or site.is_transposed:
            layer.weight_shape, layer.is_transposed = shape, site.is_transposed
        if bias is not None:
            layer.bias = bias
        return layer.train(site.module.training)  # type: ignore[no-any-return]

    def _convert(self, name: str, site: Site) -> tuple[nn.Module, Parts | None]:
        old = site.weight
        if not (base := self._bases.pop((site.module, site.parameter), None)):
            with GatheredParameters([old]):
                base = self._base(name, old.data.clone() if hasattr(old, "ds_id") else old.data)
        layer = self._layer(site, base)
        if hasattr(old, "ds_id"):  # as zero.Init would have
            old.convert_to_zero_parameters(param_list=[base.weight])
        del site.module._parameters[site.parameter]  # Frees the floats before the next are read.
        return layer, base.saved

    def finish(self, model: Any, new: Collection[str]) -> None:
        """Replaces the target layers. The parameters named in `new` stay plain and trainable."""
        from deepspeed.linear import init_lora

        self._model, self._expected = model, {}
        new, chosen = {*new, *self._saved_as_new()}, targets.choose(model, self._lora, self._bases)
        targets.check(model, self._lora, chosen)
        _keep_hub_kernels_out(model, chosen)
        head, done = model.get_output_embeddings(), {}
        for name, site in chosen.items():
            if site.key(name) in new:
                continue
            if site.module is head:
                _untie(model)
            if site not in done:  # A module may have several names.
                done[site] = self._convert(name, site)
            owner, _, child = name.rpartition(".")
            setattr(model.get_submodule(owner), child, done[site][0])
            if site.is_stack:
                experts.connect(site.module)
        if self._lora is not None:
            init_lora(model)
            for layer, saved in done.values():
                if saved:
                    saved.load_adapter(layer)
            for key, each in model.named_parameters():
                if key in new and each.is_floating_point():
                    each.requires_grad = True
        views.connect(model)
        plain.connect(model)


def _keep_hub_kernels_out(model: Any, names: Collection[str]) -> None:
    """Turns transformers' Hub kernels off if one could run in place of a converted layer."""
    replaced = (name for name, each in model.named_modules() if hasattr(each, "kernel_layer_name"))
    prefixes = tuple(f"{name}." for name in replaced)
    if getattr(model, "use_kernels", False) and any(name.startswith(prefixes) for name in names):
        model.use_kernels = False


def _untie(model: Any) -> None:
    """Keeps a converted head from being tied again, here or where the saved model is loaded."""
    for config in (model.config, *vars(model.config).values()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
