"""Sums, activations, norms and softmax along the last dimension, in one pass over memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments, library
from .abi import Function, Role
from .tensors import broadcast, check_beside, check_dense, check_writable


class Term(NamedTuple):
    """One addend of a row-wise operation: `tensor * factor`."""

    name: str  # for errors
    tensor: Tensor
    factor: float = 1.0


class Norm(NamedTuple):
    """A layer norm or an RMS norm, as in dw_norm."""

    function: Function
    eps: float
    gain: Tensor
    shift: Tensor | None = None
    gain_offset: float = 0.0

    def packed(self) -> bytes:
        return abi.NORM.pack(
            function=self.function,
            eps=self.eps,
            gain_offset=self.gain_offset,
            gain=arguments.values(self.gain),
            shift=arguments.values(self.shift),
        )


class Dropout(NamedTuple):
    ratio: float = 0.0
    seed: int = 0

    def packed(self) -> bytes:
        return abi.DROPOUT.pack(ratio=self.ratio, seed=self.seed)


NO_DROPOUT = Dropout()
_ROLES = Role.INPUT, Role.GAIN, Role.SHIFT, Role.SHIFT_GAIN


def _in_four_dimensions(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -4) if tensor.dim() > 4 else tensor


def _shares_memory(tensor: Tensor, other: Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _readable(term: Term, out: Tensor) -> Tensor:
    tensor = broadcast(term.name, term.tensor, out.shape)
    is_out = (tensor.data_ptr(), tensor.stride()) == (out.data_ptr(), out.stride())
    longest_stride = 1 if out.is_cpu else 2  # A GPU reads interleaved gates and values in place.
    if tensor.stride(-1) > longest_stride or (not is_out and _shares_memory(tensor, out)):
        tensor = term.tensor.clone(memory_format=torch.contiguous_format).expand(out.shape)
    return _in_four_dimensions(tensor)


def _dense_view(tensor: Tensor | None, row_stride: int) -> bytes:
    if tensor is None:
        return b""
    strides = abi.four_integers(0, 0, row_stride, 1)
    return abi.VIEW.pack(values=arguments.values(tensor), strides=strides)


def _dense_views(terms: Sequence[Term], out: Tensor) -> list[bytes] | None:
    """Packs the terms without making torch views, which are slow. Returns None if it cannot.

    This covers the usual case: each term is contiguous, and has the shape of `out` or of one row.
    """
    shape, start, views = out.shape, out.data_ptr(), []
    for _, tensor, _ in terms:
        is_whole, offset = tensor.shape == shape, tensor.data_ptr() - start
        is_apart = offset >= out.nbytes or -offset >= tensor.nbytes
        is_out = is_whole and offset == 0 and tensor.dtype == out.dtype
        fits = is_whole or tensor.shape == shape[-1:]
        if not (fits and tensor.is_contiguous() and (is_apart or is_out)):
            return None
        views.append(_dense_view(tensor, shape[-1] * is_whole))
    return views


def map_rows(
    inputs: Sequence[Term],
    function: Function = Function.IDENTITY,
    *,
    gain: Sequence[Term] = (),
    shift: Sequence[Term] = (),
    shift_gain: Sequence[Term] = (),
    eps: float = 0.0,
    out: Tensor | None = None,
    input_sum: Tensor | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> Tensor:
    """Computes dropout(function(inputs)) * gain + shift * shift_gain, along the last dimension.

    Each of the four is the sum of its terms. All terms broadcast to the first input, whose shape
    `out` has. `input_sum` receives the sum of the inputs. It must be contiguous, and may overlap a
    term only by being the same view.
    """
    name, first, _ = inputs[0]
    check_dense(name, first)
    if first.dim() == 0:
        raise ValueError(f"{name} has no dimensions, but needs at least one.")
    if out is None:
        out = torch.empty(first.shape, dtype=first.dtype, device=first.device)
    else:
        check_dense(name, out)
        check_writable(name, out)
    terms = [*inputs, *gain, *shift, *shift_gain]
    for each in terms[1:]:
        check_beside(each.name, each.tensor, first)

    shape: tuple[int, ...]
    target, width = out, out.shape[-1]
    if width and out.is_contiguous() and (views := _dense_views(terms, out)):
        shape = 1, 1, out.numel() // width, width
        output, sum_output = _dense_view(out, width), _dense_view(input_sum, width)
    else:
        if not (out.is_contiguous() or (out.dim() <= 4 and out.stride(-1) == 1)):
            target = torch.empty(out.shape, dtype=out.dtype, device=out.device)
        readable = [_readable(each, target) for each in terms]  # keeps any copies alive
        views, rows = [*map(arguments.view, readable)], _in_four_dimensions(target)
        shape = (1, 1, 1, *rows.shape)[-4:]
        sums = None if input_sum is None else _in_four_dimensions(input_sum)
        output, sum_output = arguments.view(rows), arguments.view(sums)
    if not out.numel():
        return out
    roles = (role for role, each in zip(_ROLES, (inputs, gain, shift, shift_gain)) for _ in each)
    packed = abi.TERM.pack_array(view=views, factor=(each.factor for each in terms), role=roles)
    job = abi.ROWWISE.pack(
        shape=abi.four_integers(*shape),
        function=function,
        eps=eps,
        gain_offset=0.0,
        output=output,
        input_sum=sum_output,
        terms=library.address_of(packed),
        term_count=len(terms),
        dropout=dropout.packed(),
    )
    arguments.call("dw_map_rows", job, out.device)
    if target is not out:
        out.detach().copy_(target)
    return out


def dense_rows_call(
    x: Tensor, function: Function, gain: Tensor | None = None, eps: float = 0.0, offset: float = 0.0
) -> Callable[[], Tensor]:
    """Packs function(x) * (gain + offset), with no checks. Each call fills the same result.

    `x` is contiguous, and the gain is one contiguous row.
    """
    out, width = torch.empty_like(x), x.shape[-1]
    if not (size := x.numel()):
        return lambda: out
    terms = abi.TERM.pack(view=_dense_view(x, width), factor=1.0, role=Role.INPUT)
    if gain is not None:
        terms += abi.TERM.pack(view=_dense_view(gain, 0), factor=1.0, role=Role.GAIN)
    job = abi.ROWWISE.pack(
        shape=abi.four_integers(1, 1, size // width, width),
        function=function,
        eps=eps,
        gain_offset=offset,
        output=_dense_view(out, width),
        input_sum=b"",
        terms=library.address_of(terms),
        term_count=len(terms) // abi.TERM.size,
        dropout=b"",
    )

    def call(device: torch.device, *kept_alive: object) -> Tensor:
        arguments.call("dw_map_rows", job, device)
        return out

    return functools.partial(call, x.device, terms, x, gain if gain is None else gain.data)


def map_dense_rows(x: Tensor, function: Function) -> Tensor:
    """Computes function(x), with no checks."""
    return dense_rows_call(x.contiguous(), function)()
