"""A decoder layer that takes a few tokens in one native call.

The model calls its layers one by one, but the first runs those after it too, into spare room in
their caches. Each then hands over its result, provided that it is called as was foreseen.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..native import abi, decoder, matmul
from ..native.attached import Attached
from ..native.attention import Tokens, find_buffer
from ..native.extents import ExtentError
from ..native.kv_cache import KVBuffer, KVCache, claim_buffer
from . import caches
from .calls import Call, check_shapes, read_call, tokens_of
from .classes import Injected, autocast_dtype, can_read, is_traced
from .families import FAMILIES
from .plan import Plan, Planner, attentions_are_recorded


class _Kept:
    """What a layer keeps between calls. A copy of it, or a move, starts afresh."""

    def __init__(self) -> None:
        self.planner: Planner | None = None
        self.decoder = decoder.Decoder()

    def __deepcopy__(self, memo: object) -> _Kept:
        return _Kept()


class _Turn(NamedTuple):
    layer: FusedLayer
    plan: Plan
    kind: caches.Kind
    before: KVCache | None
    kv_buffer: KVBuffer


class _Ahead(NamedTuple):
    """The layers that have run before their turn, from the last to the next."""

    call: Call
    tokens: Tokens
    version: int
    turns: list[tuple[_Turn, Tensor]]


_ahead: Attached[_Ahead] = Attached()


class FusedLayer(Injected):
    _deepwheel: _Kept
    _deepwheel_followers: Sequence[FusedLayer]

    def start(self, followers: Sequence[FusedLayer]) -> None:
        self._deepwheel, self._deepwheel_followers = _Kept(), tuple(followers)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._deepwheel = _Kept()
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def plan(self) -> Plan | None:
        """None if the layer has to run as the plain one."""
        kept = self._deepwheel
        if (planner := kept.planner) is None or not planner.is_current(self):
            planner = kept.planner = Planner(self)
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in planner.weights())
        return None if learns or self.training else planner.plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not is_traced() and (call := read_call(self.plain_class, args, kwargs)):
            ahead = _ahead.take(call.hidden)
            if (ahead and self._was_foreseen(call, ahead)) or (ahead := self._run(call)):
                return self._hand_over(call, ahead)
        return self.plain_class.forward(self, *args, **kwargs)

    def _was_foreseen(self, call: Call, ahead: _Ahead) -> bool:
        turn = ahead.turns[-1][0]
        if turn.layer is not self or not call.continues(ahead.call):
            return False
        now = turn.kind.read(call.cache, turn.plan.cache_index) or ()
        is_unchanged = call.hidden._version == ahead.version and not call.hidden.requires_grad
        return is_unchanged and [*map(id, now)] == [*map(id, turn.before or ())]

    def _hand_over(self, call: Call, ahead: _Ahead) -> Any:
        (_, plan, kind, _, kv_buffer), output = ahead.turns.pop()
        pair = kv_buffer.pair(ahead.tokens.cache_shape(plan.heads))
        present = kind.extend(call.cache, plan.cache_index, pair, ahead.tokens.past)
        if ahead.turns:
            _ahead.put(output, ahead)
        return call.result(output, present)

    def _run(self, call: Call) -> _Ahead | None:
        hidden, plan = call.hidden, self.plan()
        if plan is None or (kind := caches.kind_of(call.cache, plan.cache_index)) is None:
            return None
        pair = kind.read(call.cache, plan.cache_index)
        check_shapes(call, plan.width, plan.heads, pair)
        if not self._can_fuse(hidden, plan, pair):
            return None
        family = FAMILIES[self.plain_class.__name__]
        attention, past = getattr(self, family.attention), pair[0].shape[2] if pair else 0
        if (tokens := tokens_of(call, attention, plan.heads, past, family.is_rotary)) is None:
            return None

        dtype = autocast_dtype(plan.device) or plan.dtype
        kv_buffer, to_move = find_buffer(pair, tokens, plan.heads, dtype, plan.device)
        turns = [_Turn(self, plan, kind, pair, kv_buffer)]
        # Caches that have to move do so one at a time, so that each old one is freed in turn.
        if pair and not to_move and kind is not caches.OwnPair and not plan.is_watched:
            self._add_followers(turns, call, tokens, pair[0])
        layers, kv_buffers = (
            [turn.plan.packed for turn in turns],
            [turn.kv_buffer for turn in turns],
        )
        step = decoder.Step(hidden, tokens.packed(kv_buffer.dtype, to_move), layers, kv_buffers)
        outputs = self._deepwheel.decoder.run(step)
        return _Ahead(call, tokens, outputs._version, [*zip(turns, outputs.unbind())][::-1])

    @staticmethod
    def _can_fuse(hidden: Tensor, plan: Plan, pair: KVCache | None) -> bool:
        if hidden.device != plan.device or not can_read(hidden, *(pair or ())):
            return False
        if pair and not (pair[0].dtype == pair[1].dtype and can_read(pair[0])):
            return False
        rows = hidden.shape[0] * hidden.shape[1]
        return 0 < rows <= matmul.FEW_ROWS[plan.device.type] and not attentions_are_recorded()

    def _add_followers(self, turns: list[_Turn], call: Call, tokens: Tokens, keys: Tensor) -> None:
        first = turns[0].plan
        looks = first.heads[:3], first.width, first.device, keys.shape, keys.dtype, keys.device
        for layer in self._deepwheel_followers[: abi.MAX_LAYERS - 1]:
            try:
                plan = layer.plan()
            except ExtentError:  # A hook may yet gather its weights. If not, its own turn raises.
                return
            if (
                not plan
                or plan.is_watched
                or not (kind := caches.kind_of(call.cache, plan.cache_index))
            ):
                return
            if not (pair := kind.read(call.cache, plan.cache_index)):
                return
            own = pair[0].shape, pair[0].dtype, pair[0].device
            is_alike = (plan.heads[:3], plan.width, plan.device, *own) == looks
            if not is_alike or not (kv_buffer := claim_buffer(pair, tokens.total)):
                return
            turns.append(_Turn(layer, plan, kind, pair, kv_buffer))
