"""Tensor parallelism: each rank keeps some of every layer's heads, and a part of its MLP.

A family's description says which matrices those are. Each half of a layer then ends with a sum
over the ranks.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..native.abi import Function, Qkv
from ..native.attention import Heads
from .builder import Builder
from .parts import Part
from .plan import describe
from .reasons import Unfit
from .registry import family_of_stack
from .watch import Watch

_WIDTHS = ("embed_dim", "hidden_size", "split_size", "all_head_size")


class Ranks(NamedTuple):
    group: Any
    rank: int
    size: int

    def share(self, count: int) -> Tensor:
        """Returns this rank's indexes among so many."""
        return torch.arange(count, device="cpu").tensor_split(self.size)[self.rank]


def _keep(linear: Any, indexes: Tensor, axis: int) -> None:
    """Keeps these outputs (axis 0) or inputs (axis 1) of a linear layer."""
    indexes = indexes.to(linear.weight.device)
    weight = linear.by_outputs(linear.weight.data).index_select(axis, indexes)
    linear.weight = nn.Parameter(linear.by_outputs(weight), requires_grad=False)
    if linear.bias is not None and axis == 0:
        linear.bias = nn.Parameter(linear.bias.data[indexes], requires_grad=False)
    names = ("out_features", "in_features") if isinstance(linear, nn.Linear) else ("nf", "nx")
    vars(linear).update(zip(names, weight.shape), is_shard=True)


def _keep_inputs(linear: Any, indexes: Tensor, ranks: Ranks) -> None:
    def add_up(module: nn.Module, inputs: object, output: Tensor) -> None:
        if output.requires_grad:
            raise RuntimeError("An inference engine with tensor parallelism has no gradients.")
        torch.distributed.all_reduce(output, group=ranks.group)

    _keep(linear, indexes, axis=1)
    if linear.bias is not None and ranks.rank:  # The sum must hold it once.
        linear.bias = nn.Parameter(torch.zeros_like(linear.bias), requires_grad=False)
    linear.register_forward_hook(add_up)


def _keep_heads(attention: Part, heads: Heads, queries: Tensor, keys: int, ranks: Ranks) -> None:
    """Tells an attention how many heads it now has."""
    own, count = vars(attention.module), len(queries)
    counts = dict.fromkeys(("num_heads", "num_attention_heads"), count)
    counts.update(num_key_value_heads=keys, num_key_value_groups=count // keys)
    counts.update({name: own[name] // ranks.size for name in _WIDTHS if name in own})
    if "num_attention_heads" in attention.code.words - own.keys():  # It asks its config.
        own["config"] = copy.copy(own["config"])
        own["config"].num_attention_heads = count
    own.update({name: counts[name] for name in counts.keys() & own.keys()})

    def keep_alibi(module: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        by_heads = kwargs["alibi"].unflatten(0, (-1, heads.queries))
        kwargs["alibi"] = by_heads.narrow(1, ranks.rank * count, count).flatten(0, 1)

    if attention.takes("alibi"):
        attention.module.register_forward_pre_hook(keep_alibi, with_kwargs=True)


def _changes(builder: Builder, ranks: Ranks) -> Iterator[Callable[[], None]]:
    """Yields the changes that shard a stack. It makes none, and may raise."""
    readers = {step.input: parts for step, parts in zip(builder.steps, builder.parts)}
    for number, (step, parts) in enumerate(zip(builder.steps, builder.parts)):
        if heads := step.heads:
            if heads.queries % ranks.size or (heads.keys % ranks.size and ranks.size % heads.keys):
                raise Unfit(f"it has {heads.queries} heads of queries and {heads.keys} of keys")
            queries = ranks.share(heads.queries)
            keys = torch.unique(queries // (heads.queries // heads.keys))
            yield partial(_keep_heads, parts[0], heads, queries, len(keys), ranks)
            makers, size = [*builder.parts[step.input - 1], *parts[1:]], heads.size
            kept = [queries, keys, keys]
            if heads.layout is Qkv.QKV_BY_HEAD:
                kept = [(3 * queries[:, None] + torch.arange(3, device="cpu")).flatten()]
            elif len(makers) == 1:
                kept = [
                    torch.cat([queries, heads.queries + keys, heads.queries + heads.keys + keys])
                ]
            columns = torch.arange(size, device="cpu")
            inner, *outputs = (
                (each[:, None] * size + columns).flatten() for each in (queries, *kept)
            )
        elif step.activation is not Function.IDENTITY:
            makers, inner = (
                [*dict.fromkeys(parts)],
                ranks.share(width := len(step.matrices[0].weight)),
            )
            is_fused = len(makers) < len(parts)
            outputs = [torch.cat([inner, width + inner])] if is_fused else [inner] * len(makers)
        else:
            continue
        for maker, indexes in zip(makers, outputs):
            yield partial(_keep, maker.module, indexes, axis=0)
        yield partial(_keep_inputs, readers[number + 1][0].module, inner, ranks)


def shard(model: nn.Module, group: Any) -> None:
    """Splits each injected stack over the group's ranks, or raises before it changes any."""
    ranks = Ranks(group, torch.distributed.get_rank(group), torch.distributed.get_world_size(group))
    changes: list[Callable[[], None]] = []
    for module in model.modules():
        try:
            if family := family_of_stack(module):
                changes += _changes(describe(module, family, Watch(module)), ranks)
        except Unfit as reason:
            raise ValueError(
                f"tp_size={ranks.size} cannot split {type(module).__name__}, because {reason}. "
                "Choose another size, or leave out replace_with_kernel_inject to get DeepSpeed's "
                "automatic tensor parallelism."
            ) from None
    for change in changes:
        change()
    for module in model.modules():  # With more than 1, some layers go around their linear layers.
        for owner in (module, getattr(module, "config", None)):
            if getattr(owner, "pretraining_tp", 1) > 1:
                vars(owner)["pretraining_tp"] = 1
