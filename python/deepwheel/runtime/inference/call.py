"""One call of a stack: its layers note their arguments, and the last runs them all natively.

The stack's own forward still makes the embeddings, masks, positions and result, so that those are
right on every release of transformers. It only passes on what each layer returns, and so a layer
can return tensors that are filled later.
"""

from __future__ import annotations

import sys
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..native import abi
from ..native.attention import Tokens
from ..native.matmul import most_rows
from ..native.program import MOST_ROWS
from . import caches, cross
from .classes import autocast_dtype, can_read
from .growth import Growth, check_shape
from .numbering import numbered
from .parts import RECORDER
from .plan import Plan
from .reasons import Routine, Unfit
from .rope import Arguments
from .tokens import tokens_of

CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "layer_past")

# Any other argument that is given may change the result.
_UNDERSTOOD = {
    *("hidden_states", "attention_mask", "position_ids", "position_embeddings", "use_cache"),
    *("cache_position", "return_dict", "output_hidden_states", "output_attentions"),
    *("num_items_in_batch", "logits_to_keep", "last_cache_position", *CACHE_NAMES),
    "tokenizer",  # generate() takes it for stop_strings, and passes it on.
}
_BY_LAYER = ("attention_mask", "position_embeddings")


def _is_recorded(kind: str) -> bool:
    """Whether transformers is collecting the layers' attentions, or their hidden_states."""
    collector = getattr(sys.modules.get(RECORDER), "_active_collector", None)
    return collector is not None and any(kind in each for each in collector.get() or ())


class Request(NamedTuple):
    """What only the stack's own arguments show."""

    pairs: Any  # its cache, which may be a tuple of which each layer gets a part
    wants_states: bool  # of every layer


def checked_input(hidden: object, plan: Plan) -> Tensor:
    if not isinstance(hidden, Tensor) or hidden.dim() != 3:
        raise Unfit("its input is not a tensor of three dimensions")
    if hidden.shape[2] != plan.width:
        raise ValueError(
            f"The layers' input has shape {tuple(hidden.shape)}, but must be "
            f"[batch, tokens, {plan.width}]. Check the width of inputs_embeds."
        )
    if torch.is_grad_enabled() and hidden.requires_grad:
        raise Routine("a gradient is needed")
    is_cast = hidden.dtype == plan.dtype or autocast_dtype(plan.device)
    if hidden.device != plan.device or not is_cast or not can_read(hidden):
        raise Unfit(f"its input is a {type(hidden).__name__} of {hidden.dtype} on {hidden.device}")
    return hidden


def most_tokens(plan: Plan) -> float:
    """Returns the most new tokens, over the whole batch, that one native call takes now."""
    dtype = autocast_dtype(plan.device) or plan.dtype
    return min(most_rows(plan.device.type == "cpu", dtype, plan.weight_type), MOST_ROWS)


class Call:
    """Starts with the first layer's call, and raises Unfit if the layers must run plain."""

    def __init__(
        self, plan: Plan, request: Request, args: tuple[Any, ...], kwargs: Arguments
    ) -> None:
        self._plan, self._names = plan, (*plan.parameters[: len(args)], *kwargs)
        self._rows: list[tuple[Any, ...]] = []
        given = self._arguments((*args, *kwargs.values()))
        if unknown := given.keys() - _UNDERSTOOD - {*plan.family.arguments}:
            raise Unfit(f"its layers are given {min(unknown)}")
        if given.get("output_attentions") or _is_recorded("attentions"):
            raise Routine("its attention weights are asked for")
        self.hidden = hidden = checked_input(given.get("hidden_states"), plan)

        self._cache_name = next((name for name in CACHE_NAMES if name in given), None)
        cache = given.get(self._cache_name or "")
        self._open(request.pairs if type(cache) in (tuple, list) else cache, given)
        count, dtype = len(plan.layers), autocast_dtype(plan.device) or plan.dtype
        if not 0 < hidden.shape[0] * hidden.shape[1] <= (limit := most_tokens(plan)):
            raise Routine(f"it has over {limit} tokens, the most for one native call")
        self._encoded: list[Tensor] = []
        if plan.cross:
            states, cached = given["encoder_hidden_states"], self._cross_cache.tensors
            self._encoded = cross.keys_and_values(plan, cached, len(hidden), states)

        # Layers stopped returning tuples when they lost this argument.
        self._returns_tuple = "output_attentions" in plan.parameters
        is_kept = cache is not None or (self._returns_tuple and bool(given.get("use_cache")))
        held, windows = self._cache.tensors, self._cache.windows
        self._growth = Growth(held, plan.cache_shapes, windows, hidden, dtype, is_kept)
        self._first_tokens = self._tokens(given, 0)
        self._views = self._growth.views() if is_kept else []

        self._has_states = request.wants_states or _is_recorded("hidden_states")
        shape = ((count if self._has_states else 1) * hidden.shape[0], *hidden.shape[1:])
        self.outputs = hidden.new_empty(shape, dtype=torch.promote_types(hidden.dtype, dtype))
        if self._has_states:
            self._results = self.outputs.unsafe_chunk(count)
        else:
            self._results = (*repeat(plan.unfilled.expand(hidden.shape), count - 1), self.outputs)
        self._presents: list[Any] = [cache] * count
        if is_kept and type(self._cache) is caches.Pairs:
            self._presents = [*zip(self._views[::2], self._views[1::2])]
        returned = [*zip(self._results, self._presents)] if self._returns_tuple else self._results
        self._turns = zip(plan.layers, (*returned[:-1], None))
        self.is_finished = False

    def _arguments(self, row: tuple[Any, ...]) -> Arguments:
        return {name: value for name, value in zip(self._names, row) if value is not None}

    def _open(self, cache: Any, given: Arguments) -> None:
        """Opens and checks the cache, so that a wrong one is named for a long prompt too."""
        plan = self._plan
        if plan.cross is None:
            self._cache = caches.open_cache(cache, len(plan.layers))
        elif "encoder_hidden_states" not in given:
            raise Unfit("it is given no encoder_hidden_states")
        else:
            self._cache, self._cross_cache = caches.open_both(cache, len(plan.layers))
        if held := self._cache.tensors:
            check_shape(held[0], len(self.hidden), *plan.cache_shapes[0])
        if torch.is_grad_enabled() and any(each.requires_grad for each in held):
            raise Routine("a gradient is needed")

    def _tokens(self, given: Arguments, layer: int) -> Tokens:
        plan, growth = self._plan, self._growth
        past = growth.rooms[growth.group_of_layer[layer]].shape.length - self.hidden.shape[1]
        sight = plan.sights[plan.sight_of_layer[layer]]
        return tokens_of(given, sight, past, may_be_longer="cache_position" in plan.parameters)

    def take(self, layer: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Stands in for a layer's forward. If it raises Unfit, no cache has changed."""
        self._rows.append((*args, *kwargs.values()))
        expected, result = next(self._turns)
        if layer is not expected:
            raise Unfit("its layers are called out of turn")
        return self._finish() if result is None else result

    def _finish(self) -> Any:
        self._run()
        # Whoever keeps the last layer's output should not keep every layer's.
        last = self._results[-1].clone() if self._has_states else self.outputs
        return (last, self._presents[-1]) if self._returns_tuple else last

    def _by_layer(self) -> list[Any]:
        """Returns the ids of the arguments that differ by layer. Raises if any other does."""
        columns = dict(zip(self._names, zip(*self._rows)))
        is_foreseen = all(map(is_, columns.pop("hidden_states")[1:], self._results))
        if type(self._cache) is caches.Pairs and self._cache_name:
            is_foreseen &= all(map(is_, columns.pop(self._cache_name), self._cache.cache))
        varying = [
            name for name, column in columns.items() if not all(map(is_, column, repeat(column[0])))
        ]
        is_alike = {*map(len, self._rows)} == {len(self._names)}
        if not (is_foreseen and is_alike and all(name in _BY_LAYER for name in varying)):
            raise Unfit("it does more than pass each layer's output to the next")
        return [map(id, columns[name]) for name in varying]

    def _run(self) -> None:
        plan, growth, count = self._plan, self._growth, len(self._rows)
        _, kinds = numbered(zip(plan.sight_of_layer, growth.group_of_layer, *self._by_layer()))
        tokens, packed = [], []  # The first keeps the tensors alive.
        for layer in map(kinds.index, range(max(kinds) + 1)):
            given = self._arguments(self._rows[layer]) if layer else {}
            tokens.append(self._tokens(given, layer) if layer else self._first_tokens)
            room = growth.rooms[growth.group_of_layer[layer]]
            packed.append(tokens[-1].packed(room.kv_buffer.dtype, room.to_move))
        self.tokens_of_layer = [tokens[kind] for kind in kinds]
        fields = {**growth.columns(), "tokens": kinds}
        if encoded := self._encoded:
            length, places = encoded[0].shape[2], [*map(Tensor.data_ptr, encoded)]
            crossed = {"keys": places[::2], "values": places[1::2], "capacity": [length] * count}
            crossed["tokens"] = [len(packed)] * count
            packed.append(Tokens(*tokens[0][:2], length, is_causal=False).packed(encoded[0].dtype))
            fields = {
                name: [each for pair in zip(own, crossed.get(name, [0] * count)) for each in pair]
                for name, own in fields.items()
            }
        arrays = b"".join(packed), abi.KV_CACHE.pack_array(**fields)
        program = plan.program_with_states if self._has_states else plan.program
        run = program.runner(self.hidden.shape[0] * self.hidden.shape[1], self.outputs)
        run(self.hidden.contiguous(), *arrays)
        self._cache.write(self._views, self.hidden.shape[1])
        if encoded:
            self._cross_cache.write(encoded)
        self.is_finished = True
