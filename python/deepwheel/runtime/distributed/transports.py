"""The communication primitives that the collectives are built on: for one rank, and over gloo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..native.interrupts import deferred
from ..native.tensors import bytes_of, check_if_dense

# Waits for a transfer, and returns the sender's rank. A timeout of zero means the group's own.
Wait = Callable[[timedelta], int]

_PATIENCE = timedelta(seconds=0.1)  # Python handles signals only between native calls.


def check(*tensors: Tensor) -> None:
    check_if_dense("A collective's tensor", tensors)


def put(target: Tensor, source: Tensor) -> None:
    """Copies `source` into `target`. They must match in dtype and size, but not in shape."""
    check(target, source)
    if (target.numel(), target.dtype) != (source.numel(), source.dtype):
        raise ValueError(
            f"A collective has {source.numel()} values of {source.dtype} for a tensor that holds "
            f"{target.numel()} of {target.dtype}"
        )
    # The source may alias the target, which copy_() allows only if their shapes match.
    target.data.copy_(source.detach().reshape(target.shape))


class Alone:
    """The transport for one rank. It opens nothing, and tensors stay on their device and stream."""

    def reduce(self, tensor: Tensor, op: Any) -> None:
        pass

    def broadcast(self, tensor: Tensor, root: int) -> None:
        pass

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        put(outputs[0], tensor)

    def exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        put(outputs[0], inputs[0])

    def barrier(self) -> None:
        pass

    def send(self, tensor: Tensor, peer: int | None, tag: int) -> Wait:
        raise ValueError("This group has one rank, so there is none to send to or receive from")

    receive = send


def _byte_buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _put_bytes(target: Tensor, data: Tensor) -> None:
    put(target, data.view(target.dtype))


def _finish(work: Any) -> None:
    """Waits for a collective. Only a repeated Ctrl-C ends the wait, as the ranks then disagree."""
    with deferred():
        while True:
            try:
                work.wait(_PATIENCE)
                return
            except RuntimeError:
                if work.is_completed():
                    break
        work.wait()  # It raises if the collective itself has failed.


class Gloo:
    """The transport for several ranks, over gloo.

    gloo is given only contiguous CPU tensors, and only raw bytes except in reductions.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)

    def reduce(self, tensor: Tensor, op: Any) -> None:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        values = tensor.detach().to("cpu", torch.float32 if is_half else None).contiguous()
        options, is_mean = dist.AllreduceOptions(), op == dist.ReduceOp.AVG
        options.reduceOp = dist.ReduceOp.SUM if is_mean else op
        _finish(self._gloo.allreduce([values], options))
        if is_mean:
            rounding = None if values.is_floating_point() else "trunc"
            values.div_(self._gloo.size(), rounding_mode=rounding)
        tensor.data.copy_(values)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        data, options = bytes_of(tensor).cpu(), dist.BroadcastOptions()
        options.rootRank = root
        _finish(self._gloo.broadcast([data], options))
        if root != self._gloo.rank():
            _put_bytes(tensor, data)

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        received = [_byte_buffer(each.nbytes) for each in outputs]
        _finish(self._gloo.allgather([received], [bytes_of(tensor).cpu()]))
        for output, data in zip(outputs, received):
            _put_bytes(output, data)

    def exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        sizes, sent_sizes = ([each.nbytes for each in side] for side in (outputs, inputs))
        received, sent = (
            _byte_buffer(sum(sizes)),
            torch.cat([bytes_of(each).cpu() for each in inputs]),
        )
        _finish(self._gloo.alltoall_base(received, sent, sizes, sent_sizes, dist.AllToAllOptions()))
        for output, data in zip(outputs, received.split(sizes)):  # type: ignore[no-untyped-call]
            _put_bytes(output, data)

    def barrier(self) -> None:
        _finish(self._gloo.barrier(dist.BarrierOptions()))

    def send(self, tensor: Tensor, peer: int | None, tag: int) -> Wait:
        # A copy, since the caller may free the storage before gloo has read it.
        work = self._gloo.send([bytes_of(tensor).to("cpu", copy=True)], peer, tag)

        def wait(timeout: timedelta) -> int:
            work.wait(timeout)
            return int(self._gloo.rank())

        return wait

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Wait:
        data, gloo = _byte_buffer(tensor.nbytes), self._gloo
        work = gloo.recv_anysource([data], tag) if peer is None else gloo.recv([data], peer, tag)

        def wait(timeout: timedelta) -> int:
            work.wait(timeout)
            _put_bytes(tensor, data)
            return int(work._source_rank())

        return wait
