"""Speeds up generate(): its logits processors, its loop over tokens and its reordering of beams.

transformers' own loop runs the prompt and the first token after it. Ours takes over from there if
only stock code can run between tokens, so that the model needs no more checks.
"""

from __future__ import annotations

import functools
import sys
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from . import processors
from .beams import reordering_in_place
from .classes import Injected, has_own, is_traced, plain_class
from .decoder import Decoder
from .head import Head
from .parts import Part
from .reasons import Unfit
from .sampling import Loop
from .shortcut import Step, latest_step
from .stack import Stack
from .stock import has_stock_method, release
from .watch import Watch

# transformers' loops, and what they call for each token
_LOOPS = ("_sample", "_beam_search")
_HELPERS = (
    *("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"),
    "_has_unfinished_sequences",
)
_LOOP_ARGUMENTS = ("logits_processor", "stopping_criteria", "generation_config")
_UNDERSTOOD = {
    *("attention_mask", "position_ids", "inputs_embeds", "use_cache", "logits_to_keep"),
    *("cache", "past_key_values", "cache_position", "streamer", "synced_gpus", "tokenizer"),
    *_LOOP_ARGUMENTS,
}


def _has_stock_methods(instance: object, *names: str) -> bool:
    is_stock = all(has_stock_method(type(instance), name) for name in names)
    return is_stock and vars(instance).keys().isdisjoint(names)


def _is_stock_streamer(streamer: Any) -> bool:
    """Whether it only prints. A streamer that is iterated runs its reader's code between tokens."""
    return (
        type(streamer).__name__ == "TextStreamer"
        and _has_stock_methods(streamer, "put", "on_finalized_text")
        and _has_stock_methods(streamer.tokenizer, "decode")
    )


def _is_plain_request(args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether the arguments of a decoding loop are all known, and bring no user code."""
    if not (4, 52) <= release() < (6,) or len(args) != 1 or is_traced():
        return False
    given = {name for name, value in options.items() if value is not None and value is not False}
    if not {*_LOOP_ARGUMENTS} <= given <= _UNDERSTOOD - {"synced_gpus"}:
        return False
    listed, criteria, config = map(options.__getitem__, _LOOP_ARGUMENTS)
    return (
        not (config.output_attentions or config.output_hidden_states or config.is_assistant)
        and processors.is_self_contained(listed)
        and processors.is_self_contained(criteria)
        and criteria.max_length is not None
        and "ConfidenceCriteria" not in (type(each).__name__ for each in criteria)  # reads scores
        and ("streamer" not in given or _is_stock_streamer(options["streamer"]))
    )


def _stack_and_head(model: Generating) -> tuple[Stack, nn.Module]:
    """Raises Unfit unless a step of the model is its stack and its head, in stock code alone."""
    children, kind = [*model._modules.values()], model.plain_class
    stack, head = children if len(children) == 2 else (None, None)
    if not (isinstance(stack, Stack) and head is not None):
        raise Unfit("it is not a stack and a head")
    is_capped = getattr(model.config, "final_logit_softcapping", None) is not None
    if is_capped or not kind.__name__.endswith(("ForCausalLM", "LMHeadModel")):
        raise Unfit("its logits are not its head's")
    for module in (model, stack, head):
        Part(module, "", Watch()).audit_code(plain_class(stack).__module__)
    mixin = sys.modules["transformers.generation.utils"].GenerationMixin
    for name in (*_LOOPS, *_HELPERS):
        method = getattr(kind if name in _LOOPS else type(model), name, None)
        is_inherited = has_stock_method(mixin, name) and method is getattr(mixin, name)
        if not is_inherited or has_own(model, name):
            raise Unfit(f"it has its own {name}")
    return stack, head


def _undisturbed_layers(model: Generating) -> int:
    """Returns the number of layers if a step of the model runs only stock code, or else 0."""
    try:
        stack = _stack_and_head(model)[0]
        plan = stack.plan()[0]
    except Unfit:
        return 0
    return len(plan.layers) if stack.shortcut(plan).is_open else 0


@functools.cache
def _interrupting(kind: Any) -> Any:
    """Returns a subclass of the list of stopping criteria that lets a Handover see each verdict."""

    def call(self: Any, sequences: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.handover.judge(sequences, kind.__call__(self, sequences, *args, **kwargs))

    return type(kind.__name__, (kind,), {"__call__": call})


class Handover:
    """Stops transformers' loop as soon as ours can go on. It stands in for the streamer too."""

    def __init__(self, model: Generating, options: dict[str, Any]) -> None:
        self._model, self._options = model, options
        self.steps: list[Step] = []
        self.decoder: Decoder | None = None
        self.is_finished: Any = False  # for each sequence
        self._is_decided = False

    def options(self) -> dict[str, Any]:
        """Returns the arguments for transformers' loop."""
        kind: Any = type(criteria := self._options["stopping_criteria"])
        criteria = _interrupting(kind)(criteria)
        criteria.handover = self
        streamer = {} if self._options.get("streamer") is None else {"streamer": self}
        return {**self._options, "stopping_criteria": criteria, **streamer}

    def judge(self, sequences: Tensor, verdict: Tensor) -> Tensor:
        if not self._is_decided:
            self.is_finished = verdict | self.is_finished
            if self.steps:
                self._is_decided = True
                self.decoder = self._decoder(sequences, self.steps.pop())
        return torch.ones_like(verdict) if self.decoder else verdict

    def _decoder(self, sequences: Tensor, step: Step) -> Decoder | None:
        most = self._options["stopping_criteria"].max_length - sequences.shape[1]
        try:
            stack, head = _stack_and_head(self._model)
            plan, held = stack.plan()
        except Unfit:
            return None
        shortcut = stack.shortcut(plan)
        is_fit = (
            shortcut.is_proven(step)
            and step.source.dim() == 2
            and sequences.device == step.source.device
            and all(name in stack._modules for name in shortcut.ends)
            and shortcut.reaches(step.cache, step.past + 1 + most)
        )
        if not is_fit or self.is_finished.all():
            return None
        return Decoder(stack, shortcut, held, head, step, most)

    def put(self, tokens: Tensor) -> None:
        self._options["streamer"].put(tokens)

    def end(self) -> None:
        if not self.decoder:
            self._options["streamer"].end()

    def finish(self, result: Any) -> Any:
        """Returns the result of transformers' loop, with all that ours adds."""
        if not (decoder := self.decoder):
            return result
        streamer = self._options.get("streamer")
        listed, criteria, config = map(self._options.__getitem__, _LOOP_ARGUMENTS)
        loop, is_bare = Loop(listed, criteria, config, streamer), isinstance(result, Tensor)
        try:
            sequences = loop.run(decoder, result if is_bare else result.sequences, self.is_finished)
        finally:
            decoder.close()
        if streamer is not None:
            streamer.end()
        if is_bare:
            return sequences
        result.sequences = sequences
        for name, more in (("scores", loop.scores), ("logits", loop.logits)):
            if more:
                result[name] += tuple(more)
        return result


class Generating(Injected):
    """A model of transformers that generates."""

    plain_class: Any
    config: Any

    def _get_logits_processor(self, *args: Any, **kwargs: Any) -> Any:
        return processors.quicker(self.plain_class._get_logits_processor(self, *args, **kwargs))

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        for head in (each for each in self.children() if isinstance(each, Head) and each.bits):
            head.dequantize()
        return self.plain_class.resize_token_embeddings(self, *args, **kwargs)

    def _sample(self, *args: Any, **options: Any) -> Any:
        if not _is_plain_request(args, options):
            return self.plain_class._sample(self, *args, **options)
        handover = Handover(self, options)
        token = latest_step.set(handover.steps)
        try:
            result = self.plain_class._sample(self, *args, **handover.options())
        finally:
            latest_step.reset(token)
        return handover.finish(result)

    def _beam_search(self, *args: Any, **options: Any) -> Any:
        layers = _undisturbed_layers(self) if _is_plain_request(args, options) else 0
        cache = options.get("cache", options.get("past_key_values"))
        with reordering_in_place(cache, layers, len(args[0])) if layers else nullcontext():
            return self.plain_class._beam_search(self, *args, **options)
