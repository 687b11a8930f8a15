"""The injected stack and its layers, which decide at each call between native and plain code."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from .call import Call, Request
from .caller import warn_caller
from .classes import Injected, is_dynamo_compiling, is_traced, parameter_names
from .plan import Plan, layer_list, plan_for
from .projection import arrange
from .reasons import Routine, Unfit
from .registry import family_of_stack
from .shortcut import Shortcut
from .watch import Watch


class _Built(NamedTuple):
    watch: Watch
    layers: nn.ModuleList | None
    outcome: Plan | tuple[type[Unfit], str]  # no exception, whose traceback would hold the model


class Record:
    """What a stack keeps between calls. A copy of the stack starts afresh."""

    def __init__(self) -> None:
        self.built: _Built | None = None
        self.shortcut: Shortcut | None = None
        self.native_calls = 0
        self.plain_calls: Counter[str] = Counter()  # by reason

    def __deepcopy__(self, memo: object) -> Record:
        return Record()


class _Turn:
    """A stack's call that is under way on this thread."""

    def __init__(self, plan: Plan, request: Request) -> None:
        self.plan, self.request = plan, request
        self.call: Call | None = None
        self.reason: Unfit | None = None


_turn: ContextVar[_Turn | None] = ContextVar("turn", default=None)


class Layer(Injected):
    """A layer. Within a native call of its stack, it only notes its arguments."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Goes straight to a native call under way, unless transformers records the output."""
        turn = None if is_dynamo_compiling() else _turn.get()
        call = turn and turn.call
        if not call or call.is_finished or self._forward_hooks or "forward" in self.__dict__:
            return super().__call__(*args, **kwargs)
        return call.take(self, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        turn = None if is_traced() else _turn.get()
        if turn and turn.call is None and self is turn.plan.layers[0]:
            try:
                turn.call = Call(turn.plan, turn.request, args, kwargs)
            except Unfit as reason:
                turn.reason = type(reason)(*reason.args)
        if turn and turn.call and not turn.call.is_finished:
            return turn.call.take(self, args, kwargs)
        return self.plain_class.forward(self, *args, **kwargs)


class Stack(Injected):
    """A module of transformers whose forward loops over its layers, such as LlamaModel."""

    config: Any

    @property
    def record(self) -> Record:
        record: Record = vars(self).get("_deepwheel") or vars(self).setdefault(
            "_deepwheel", Record()
        )
        return record

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.record.built = self.record.shortcut = None  # so that a move to the CPU frees the GPU
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def warn_if_padding_and_no_attention_mask(self, input_ids: Any, attention_mask: Any) -> None:
        # transformers first asks CUDA about graph capture, which is slow where there is no GPU.
        if attention_mask is None and self.config.pad_token_id is not None:
            super().warn_if_padding_and_no_attention_mask(input_ids, None)  # type: ignore[misc]

    def _build(self) -> _Built:
        if held := arrange(self):  # This ends with no change to the model, so is not remembered.
            raise Unfit(
                f"a state dict that is still in use holds {held[0]}.weight in another layout"
            )
        family, layers = family_of_stack(self), layer_list(self)[1]
        watch = Watch(layers)
        assert family
        try:
            return _Built(watch, layers, plan_for(self, family, watch))
        except Unfit as reason:
            return _Built(watch, layers, (type(reason), str(reason)))

    def plan(self) -> tuple[Plan, object]:
        """Returns the plan, and what keeps its weights alive. Raises Unfit if there is none now."""
        if self.training:
            raise Routine("it is in train mode")
        if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
            raise Unfit("there is a hook for all modules")
        built = self.record.built
        if (
            not built
            or built.layers is not layer_list(self)[1]
            or (held := built.watch.hold()) is None
        ):
            self.record.built = self.record.shortcut = None
            built = self.record.built = self._build()
            held = built.watch.hold()
        if not isinstance(plan := built.outcome, Plan):
            raise plan[0](plan[1])
        if held is None:
            raise Routine("another thread is changing it")
        if torch.is_grad_enabled() and any(each.requires_grad for each in built.watch.weights()):
            raise Routine("a gradient is needed")
        return plan, held

    def shortcut(self, plan: Plan) -> Shortcut:
        shortcut = self.record.shortcut
        if not (shortcut and shortcut.plan is plan and shortcut.is_current(self)):
            shortcut = self.record.shortcut = Shortcut(self, plan)
        return shortcut

    def _note(self, reason: Unfit) -> None:
        counts = self.record.plain_calls
        counts[str(reason)] += 1
        if counts[str(reason)] == 1 and not isinstance(reason, Routine):
            warn_caller(
                f"{type(self).__name__} runs transformers' own layers, which are slower, because "
                f"{reason}. The engine's injection_report() says more."
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        plain = self.plain_class.forward
        if is_traced():
            return plain(self, *args, **kwargs)
        try:
            plan, _held = self.plan()
            given = dict(zip(parameter_names(self.plain_class), args), **kwargs)
            shortcut = self.shortcut(plan)
            step = shortcut.step_of(self, given)
            if step and shortcut.is_proven(step):
                result = shortcut.run(self, step)
                self.record.native_calls += 1
                return result
            wants_states = given.get("output_hidden_states") or self.config.output_hidden_states
            request = Request(given.get("past_key_values"), bool(wants_states))
            token = _turn.set(turn := _Turn(plan, request))
            try:
                result = plain(self, *args, **kwargs)
            finally:
                _turn.reset(token)
            if turn.call and not turn.call.is_finished:
                raise Unfit("it does not call all of its layers")
            if step and turn.call:
                shortcut.compare(self, step, turn.call, result)
        except Unfit as reason:
            self._note(reason)
        else:
            if turn.reason:
                self._note(turn.reason)
            self.record.native_calls += turn.call is not None
            return result
        return plain(self, *args, **kwargs)
