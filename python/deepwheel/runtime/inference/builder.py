"""What a family's description calls to list the steps of a layer."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..native import abi
from ..native.abi import Function, Qkv, StepKind
from ..native.attention import Heads
from ..native.matmul import Matrix
from ..native.program import Step
from ..native.rowwise import Norm
from ..native.tensors import check_if_dense
from .arithmetic import ACTIVATIONS, NORMS, stock_name
from .parts import Part
from .projection import Projection
from .reasons import Unfit
from .rope import Arguments, Rope
from .stock import is_stock_function


class Buffer(NamedTuple):
    """A step's result, or the layer's input."""

    number: int
    widths: tuple[int, ...]  # of the outputs that lie in it end to end


class Half(NamedTuple):
    """The first or the second half of a linear layer's outputs."""

    linear: Part
    is_second: bool


class Sight(NamedTuple):
    """What a self-attention takes from each call. Layers with equal ones share that work."""

    queries: int
    keys: int
    size: int
    backend: str
    is_causal: bool  # where it gets no mask
    has_triangle: bool  # of its own, which holds beside any mask
    rope: Rope | None
    mask: Callable[[Arguments], Tensor] | None  # in place of the argument attention_mask


@functools.cache
def _backend_reader(backend: str) -> Callable[[], tuple[Any, ...]]:
    """Returns a reader of the functions that transformers and torch run for that backend."""
    table = getattr(sys.modules["transformers.modeling_utils"], "ALL_ATTENTION_FUNCTIONS", {})
    return lambda: (table.get(backend), torch.nn.functional.scaled_dot_product_attention)


def _window_of(triangle: Tensor, path: str) -> int:
    """Returns how many positions a token sees through an attention's own mask, or 0 for all."""
    seen = triangle[0, 0].bool()
    window = int(seen[-1].sum())
    if not window or not torch.equal(seen, torch.ones_like(seen).tril().triu(1 - window)):
        raise Unfit(f"{path}.bias is not a causal mask")
    return 0 if window == len(seen) else window


class Builder:
    """Collects the steps of a stack's layers. Each method adds a step, and returns its result."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.parts: list[list[Part]] = []  # of each step: its linear layers, or its attention
        self.sights: list[Sight] = []
        self.crosses: list[Heads] = []
        self.encoders: list[nn.Module] = []

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise Unfit(reason)

    def matmul(
        self,
        x: Buffer,
        *linears: Part | Half,
        norm: Part | None = None,
        act: Part | None = None,
        times: Part | Half | None = None,
        add: Buffer | None = None,
    ) -> Buffer:
        """Computes act(linears(norm(x))) * times(norm(x)) + add, with up to three linear layers."""
        matrices = [*map(self._matrix, linears)]
        step = Step(
            StepKind.MATMUL,
            x.number,
            residual=add.number if add else abi.NO_BUFFER,
            norm=self._norm(norm),
            matrices=matrices,
            linear=self._matrix(times) if times else None,
            activation=self._known(act, ACTIVATIONS) if act else Function.IDENTITY,
        )
        used = [
            each.linear if isinstance(each, Half) else each for each in (*linears, times) if each
        ]
        return self._add(step, used, *(len(each.weight) for each in matrices))

    def halves(self, linear: Part) -> tuple[Half, Half]:
        """Returns the halves of a linear layer that holds two matrices. It adds no step."""
        return Half(linear, is_second=False), Half(linear, is_second=True)

    def norm(self, x: Buffer, norm: Part, add: Buffer | None = None) -> Buffer:
        """Computes norm(x) + add."""
        residual = add.number if add else abi.NO_BUFFER
        step = Step(StepKind.ROWS, x.number, residual=residual, norm=self._norm(norm))
        return self._add(step, [], sum(x.widths))

    def attend(
        self,
        qkv: Buffer,
        attention: Part,
        size: int,
        scale: float,
        *,
        key_heads: int | None = None,
        by_head: bool = False,
        rope: Rope | None = None,
        head_norms: tuple[Part | None, Part | None] = (None, None),
        soft_cap: float | None = None,
        triangle: Tensor | None = None,
        mask: Callable[[Arguments], Tensor] | None = None,
        is_causal: bool = True,
    ) -> Buffer:
        """Computes self-attention, with heads of `size` columns and the layer's KV cache.

        `key_heads` is for one matrix with fewer keys than queries, and `by_head` for one that keeps
        each head's query, key and value together. `triangle` is a causal mask of the attention's
        own. A sliding window needs no option, since the layer's mask and cache hold it.
        """
        path, count = attention.path, sum(qkv.widths) // size
        keys = qkv.widths[1] // size if len(qkv.widths) == 3 else key_heads or count // 3
        backend = self.backend_of(attention)
        if attention.has("is_causal") and attention.is_causal != is_causal:
            raise Unfit(f"{path}.is_causal is {attention.is_causal}")
        for name in ("layer_idx", "layer_id"):
            if attention.get(name) not in (None, len(self.sights)):
                raise Unfit(f"{path}.{name} is not the layer's place in the stack")
        if attention.get("sliding_window") or attention.configured("sliding_window"):
            self.require(backend in ("eager", "sdpa"), f"{backend} has a sliding window of its own")
        if soft_cap and backend == "sdpa":  # transformers' sdpa refuses a cap, or leaves it out.
            sdpa = _backend_reader(backend)()[0]
            self.require(sdpa and "softcap" not in sdpa.__code__.co_consts, "sdpa has no soft cap")
            soft_cap = None
        heads = Heads(
            queries=count - 2 * keys,
            keys=keys,
            size=size,
            scale=float(scale),
            soft_cap=soft_cap or 0.0,
            window=0 if triangle is None else _window_of(triangle, path),
            layout=Qkv.QKV_BY_HEAD if by_head else Qkv.QKV_APART,
            rotates_pairs=bool(rope and rope.in_pairs),
            query_norm=self._norm(head_norms[0], size),
            key_norm=self._norm(head_norms[1], size),
        )
        self.sights.append(Sight(*heads[:3], backend, is_causal, triangle is not None, rope, mask))
        step = Step(StepKind.ATTEND, qkv.number, heads=heads)
        return self._add(step, [attention], heads.queries * size)

    def cross_attend(
        self, queries: Buffer, attention: Part, size: int, scale: float, *cached: Part
    ) -> Buffer:
        """Computes attention to the encoder's keys and values, which the `cached` layers make."""
        self.backend_of(attention)
        self.require(not attention.get("is_causal"), f"{attention.path} is causal")
        index = attention.get("layer_idx", len(self.crosses))
        self.require(index == len(self.crosses), f"{attention.path}.layer_idx is not its place")
        count = sum(queries.widths) // size
        heads = Heads(count, count, size, float(scale), layout=Qkv.QUERIES_ONLY)
        for each in cached:
            self._matrix(each)
            self.encoders.append(each.module)
        self.crosses.append(heads)
        step = Step(StepKind.ATTEND, queries.number, heads=heads)
        return self._add(step, [attention, *cached], count * size)

    def backend_of(self, attention: Part) -> str:
        """Returns transformers' name for the code that computes this attention."""
        name = attention.kind.__name__  # Up to transformers 4.47, each backend has a class.
        by_class = "sdpa" if "Sdpa" in name else "flash_attention_2" if "Flash" in name else "eager"
        is_chosen = "ALL_ATTENTION_FUNCTIONS" in attention.code.words
        backend = (attention.configured("_attn_implementation") if is_chosen else None) or by_class
        is_known = backend in ("eager", "sdpa") or backend.startswith("flash_attention")
        self.require(is_known, f"its attention is {backend}")
        functions = attention.watch.probe(_backend_reader(backend))
        self.require(all(map(is_stock_function, functions)), f"{backend} has been replaced")
        self.require(not attention.configured("output_attentions"), "output_attentions is set")
        return backend

    def _add(self, step: Step, parts: list[Part], *widths: int) -> Buffer:
        self.steps.append(step)
        self.parts.append(parts)
        return Buffer(len(self.steps), widths)

    def _known(self, part: Part, table: dict[str, Any]) -> Any:
        if not isinstance(part, Part):
            raise Unfit(f"it has {part!r} in place of a module")
        if (name := stock_name(part.module)) not in table:
            raise Unfit(f"{part.path} is a {part.class_name}, which native code does not know")
        return table[name]

    def _norm(self, part: Part | None, size: int | None = None) -> Norm | None:
        if part is None:
            return None
        kind = self._known(part, NORMS)
        gain, shift = part.weight, part.get("bias")
        self.require(isinstance(gain, Tensor), f"{part.path} has no weight")
        self.require(size in (None, gain.numel()), f"{part.path} is not over one head")
        check_if_dense(f"A weight of {part.path}", (gain, shift))
        return Norm(kind.function, getattr(part, kind.eps), gain, shift, kind.gain_offset)

    def _matrix(self, linear: Part | Half) -> Matrix:
        if isinstance(linear, Half):
            whole = self._matrix(linear.linear)
            halves = (each if each is None else each.chunk(2) for each in whole.tensors)
            return Matrix._make((*(each and each[linear.is_second] for each in halves), whole[-1]))
        module = linear.module
        if not isinstance(module, Projection) or "weight" not in module._parameters:
            raise Unfit(f"{linear.path} is a {linear.class_name}, not a plain linear layer")
        weights = [
            getattr(linear, name) for name in ("weight", "bias", "scale") if linear.has(name)
        ]
        check_if_dense(f"A weight of {linear.path}", weights)  # before torch makes views of them
        return module.matrix()
