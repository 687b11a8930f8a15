"""A stack's call for one new token, without the stack's own forward or the layers' stand-ins.

Each form of call first runs through transformers' code. The shortcut takes later calls of that form
only if it would have given the layers the same input, mask and RoPE tables, and the same result.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..native.attention import Tokens
from . import rope
from .caches import Pairs, open_cache
from .call import CACHE_NAMES, Call, checked_input, most_tokens
from .classes import autocast_dtype, has_own, plain_class
from .parts import Part
from .plan import Plan, layer_list
from .reasons import Unfit
from .stock import code_of, is_stock_function, release
from .stretch import Stretch, step_tokens
from .watch import Watch

# What each setting of a call must be, whether it comes from an argument or from the config
_SETTINGS = {"use_cache": True, "return_dict": True, "output_attentions": False}
_UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("output_hidden_states", "tokenizer", *_SETTINGS, *CACHE_NAMES),
}


class Step(NamedTuple):
    """The checked arguments of a call that adds one token to a KV cache."""

    form: Hashable
    source: Tensor  # the tokens, or their embeddings
    mask: Tensor | None  # [batch, past + 1]
    positions: Tensor
    cache: Pairs
    past: int  # including what has left a sliding window
    wants_states: bool


# While this is a list, it is given the latest step that took a shortcut.
latest_step: ContextVar[list[Step] | None] = ContextVar("latest_step", default=None)


def _is_tensor(value: object, device: torch.device, *shapes: tuple[int, ...]) -> bool:
    return type(value) is Tensor and value.shape in shapes and value.device == device


def _mask_makers() -> tuple[Any, ...]:
    masking = sys.modules.get("transformers.masking_utils")
    table = getattr(masking, "ALL_MASK_ATTENTION_FUNCTIONS", {})
    return table.get("eager"), table.get("sdpa"), getattr(masking, "causal_mask_function", None)


def _seen(tokens: Tokens) -> Tensor:
    """Returns which positions each sequence attends to."""
    mask, shape = tokens.mask, (tokens.batch, 1, 1, tokens.past + 1)
    if mask is None:
        return torch.ones(shape, dtype=torch.bool, device="cpu")
    return (mask if mask.dtype == torch.bool else mask == 0)[..., : shape[3]].expand(shape).cpu()


def _are_equal(ours: Sequence[Tensor | None], theirs: Sequence[Tensor | None]) -> bool:
    return len(ours) == len(theirs) and all(
        a is b if a is None or b is None else a.dtype == b.dtype and torch.equal(a, b)
        for a, b in zip(ours, theirs)
    )


class Shortcut:
    """It holds until a setting, a module or the code of the stack changes, but for its layers."""

    def __init__(self, stack: nn.Module, plan: Plan) -> None:
        self.plan, self._config, self._watch = plan, stack.config, Watch()
        self._kind, self._code = type(stack), code_of(plain_class(stack))
        self._results: dict[Hashable, Any] = {}  # each form's class and name of cache, if proven
        try:
            self._audit(stack)
            self.is_open = True
        except Unfit:
            self.is_open = False

    def _audit(self, stack: nn.Module) -> None:
        plan, watch, config, sight = self.plan, self._watch, self._config, self.plan.sights[0]
        is_plain = len(plan.sights) == 1 and not sight.mask and sight.rope in (None, rope.given())
        if not (plan.family.ends and is_plain and release() >= (4, 52)):
            raise Unfit("its forward does more than call its modules")
        self.ends, self.has_rope = plan.family.ends, sight.rope is not None
        watch.code(self._code)
        watch.entries(vars(config))
        watch.entries(stack._modules)
        members, helpers = vars(type(stack)), self._code.methods - {"forward"}
        is_stock = all(map(is_stock_function, watch.probe(_mask_makers)))
        if watch.probe(lambda: members.keys() & helpers) or self._code.replaced or not is_stock:
            raise Unfit("it does not run transformers' own code")
        for name, child in stack._modules.items():
            if child is not None and child is not layer_list(stack)[1]:
                Part(child, name, watch).audit_code(plain_class(stack).__module__)
        kinds = watch.probe(lambda: tuple(getattr(config, "layer_types", None) or ()))
        self._window: int = getattr(config, "sliding_window", None) or 0
        self._windows = tuple(
            self._window - 1 if self._window and kind == "sliding_attention" else 0
            for kind in kinds or ["sliding_attention"] * len(plan.layers)
        )
        self._defaults = {
            name: getattr(config, name, None) for name in (*_SETTINGS, "output_hidden_states")
        }

    def is_current(self, stack: nn.Module) -> bool:
        is_same = type(stack) is self._kind and vars(stack).get("config") is self._config
        return is_same and self._watch.hold() is not None

    def reaches(self, cache: Pairs, length: int) -> bool:
        """Whether, up to that length, each layer attends to all that this cache keeps for it."""
        is_in_window = length <= self._window or not any(self._windows)
        return cache.windows == self._windows or (is_in_window and not any(cache.windows))

    def step_of(self, stack: nn.Module, given: rope.Arguments) -> Step | None:
        """Returns the call as a step, if it is one. Otherwise, transformers' code will judge it."""
        if not self.is_open:
            return None
        plan, device = self.plan, self.plan.device
        given = {name: value for name, value in given.items() if value is not None}
        settings = {**self._defaults, **given}
        wants_states = settings["output_hidden_states"] or False
        has_words = "input_ids" in given
        source = given.get("input_ids" if has_words else "inputs_embeds")
        cache: Any = given.get("cache", given.get("past_key_values"))
        if (
            type(source) is not Tensor
            or source.shape[1:] != ((1,) if has_words else (1, plan.width))
            or source.device != device
            or not 0 < len(source) <= most_tokens(plan)
            or (has_words and "inputs_embeds" in given)
            or not hasattr(cache, "get_seq_length")
            or not given.keys() <= _UNDERSTOOD
            or (source.is_cuda and torch.cuda.is_current_stream_capturing())  # Checks would wait.
            or any(settings[name] is not value for name, value in _SETTINGS.items())
            or type(wants_states) is not bool
            or any(has_own(stack, name) for name in vars(stack).keys() & self._code.methods)
        ):
            return None
        try:
            opened = open_cache(cache, len(plan.layers))
        except Unfit:
            return None
        held, batch, past = opened.tensors, len(source), cache.get_seq_length()
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if (
            not held
            or not self.reaches(opened, past + 1)
            or (torch.is_grad_enabled() and any(each.requires_grad for each in held))
            or any(
                held[2 * opened.windows.index(window)].shape[2:3] != (min(past, window or past),)
                for window in {*opened.windows}
            )
            or not (mask is None or _is_tensor(mask, device, (batch, past + 1)))
            or not (positions is None or _is_tensor(positions, device, (batch, 1), (1, 1)))
            or ("cache_position" in given and given["cache_position"].tolist() != [past])
        ):
            return None
        if positions is None:
            positions = torch.full((1, 1), past, device=device)
        form = frozenset(given), wants_states, autocast_dtype(device)
        return Step(form, source, mask, positions, opened, past, wants_states)

    def is_proven(self, step: Step) -> bool:
        return bool(self._results.get(step.form))

    def four_dimensional(self, mask: Tensor) -> Tensor:
        """Returns the mask that the layers get for a single token's mask of padding."""
        seen = mask.bool()[:, None, None]
        if self.plan.sights[0].backend != "eager":
            return seen
        # It differs from a bool mask for a sequence that is all padding.
        least = torch.finfo(self.plan.dtype).min
        added = torch.full_like(seen, least, dtype=self.plan.dtype)
        return added.masked_fill_(seen, 0)

    def _inputs(self, stack: nn.Module, step: Step) -> tuple[Tensor, Tensor | None, Any]:
        """Returns the layers' input, their mask and their RoPE tables."""
        source, ends = step.source, self.ends
        hidden = source if source.dim() == 3 else getattr(stack, ends.words)(source)
        mask = None if step.mask is None else self.four_dimensional(step.mask)
        if self.has_rope:
            return hidden, mask, getattr(stack, ends.positions)(hidden, step.positions)
        return hidden + getattr(stack, ends.positions)(step.positions).to(hidden.device), mask, None

    def _states(self, stack: nn.Module, step: Step, hidden: Tensor, outputs: Tensor) -> Any:
        """Returns the normed output, after any other hidden states that are asked for."""
        *others, last = (
            (hidden, *outputs.unsafe_split(len(hidden))) if step.wants_states else [outputs]
        )
        return *others, getattr(stack, self.ends.norm)(last)

    def run(self, stack: nn.Module, step: Step) -> Any:
        """Returns what the stack's forward would. If it raises, the cache has not changed."""
        hidden, mask, tables = self._inputs(stack, step)
        hidden = checked_input(hidden, self.plan)
        stretch = Stretch(self.plan, step.cache, hidden, mask, tables, 1, step.wants_states)
        stretch.run(hidden.contiguous())
        states = self._states(stack, step, hidden, stretch.outputs)
        stretch.write(1)
        if (noted := latest_step.get()) is not None:
            noted[:] = [step]
        kind, cache_name = self._results[step.form]
        fields = {
            cache_name: step.cache.cache,
            "hidden_states": states if step.wants_states else None,
        }
        return kind(last_hidden_state=states[-1], **fields)

    def compare(self, stack: nn.Module, step: Step, call: Call, result: Any) -> None:
        """Decides on the step's form, by a native call that transformers' forward has made."""
        if step.form in self._results:
            return
        hidden, mask, tables = self._inputs(stack, step)
        ours = [hidden, *self._states(stack, step, hidden, call.outputs)]
        fields = dict(result) if isinstance(result, dict) else {}
        cache_name = next((name for name in CACHE_NAMES if name in fields), "")
        last = fields.pop("last_hidden_state", None)
        theirs = [call.hidden, *fields.pop("hidden_states", [last])]
        is_same = [*fields] == [cache_name] and fields[cache_name] is step.cache.cache
        for tokens in {id(each): each for each in call.tokens_of_layer}.values():
            own = step_tokens(self.plan, hidden, mask, tables, tokens.past)
            ours += _seen(own), own.cos, own.sin
            theirs += _seen(tokens), tokens.cos, tokens.sin
        is_same = is_same and _are_equal(ours, theirs)
        self._results[step.form] = (type(result), cache_name) if is_same else None
