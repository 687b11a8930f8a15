"""Our process group. When a collective returns, it is done or queued on the current stream."""

# torch's stubs overload each method, for forms that torch.distributed never calls.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Work, _create_work_from_future

from .transports import Alone, Gloo, Wait, check, put

Tensors = Sequence[Tensor]


def _done(tensors: Tensors = ()) -> Work:
    """Returns a completed Work. A stream that waits on it waits for the queued copies."""
    gpus = list({each.device for each in tensors if each.is_cuda})
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=gpus)  # type: ignore[arg-type]
    future.set_result([each.detach() for each in tensors])
    return _create_work_from_future(future)


class _Pending(Work):
    """The Work of a send or receive. It is asynchronous, since both peers may send at once."""

    def __init__(self, wait: Wait) -> None:
        super().__init__()
        self._wait = wait
        self._sender: int | None = None  # Set once the transfer is done.

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._sender is None:
            self._sender = self._wait(timeout or timedelta(0))
        return True

    def _source_rank(self) -> int | None:
        self.wait()
        return self._sender


def _reduction(opts: Any) -> Any:
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    if op == dist.ReduceOp.PREMUL_SUM:
        raise ValueError("PREMUL_SUM needs nccl. Scale the tensor, and then use SUM.")
    return op


class Group(dist.ProcessGroup):
    """A ProcessGroup that builds every collective from the primitives in transports.py."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._transport = Alone() if size == 1 else Gloo(store, rank, size, timeout)
        self._name = self._description = ""

    # torch keeps these in a group's C++ backends, and this group has none.

    def getBackendName(self) -> str:
        return "deepwheel"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def _for_each_rank(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self.size():
            raise ValueError(f"A collective got {len(tensors)} tensors for {self.size()} ranks")
        check(*tensors)
        return tensors

    def _chunks(self, whole: Tensor, rows: Sequence[int] = ()) -> Tensors:
        """Splits a tensor into one chunk for each rank: equally, or by the given row counts."""
        check(whole)
        if rows:
            return self._for_each_rank(whole.detach().split(list(rows)))  # type: ignore[no-untyped-call]
        if whole.numel() % self.size():
            raise ValueError(f"{whole.numel()} values do not divide among {self.size()} ranks")
        return [whole] if self.size() == 1 else whole.detach().view(-1).tensor_split(self.size())

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        op = _reduction(opts)
        check(*tensors)
        for tensor in tensors:
            self._transport.reduce(tensor, op)
        return _done(tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        check(*tensors)
        return self.allreduce([each if is_root else each.clone() for each in tensors], opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        if not 0 <= opts.rootRank < self.size():
            raise ValueError(f"The source is rank {opts.rootRank}, in a group of {self.size()}")
        check(*tensors)
        for tensor in tensors:
            self._transport.broadcast(tensor, opts.rootRank)
        return _done(tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        for output, tensor in zip(outputs, inputs):
            self._transport.gather(self._for_each_rank(output), tensor)
        return _done([each for output in outputs for each in output])

    def allgather_coalesced(
        self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([*zip(*by_rank)], inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([*map(self._chunks, outputs)], inputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        unwanted = [[torch.empty_like(each) for _ in range(self.size())] for each in inputs]
        return self.allgather(outputs if opts.rootRank == self.rank() else unwanted, inputs)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        is_root = opts.rootRank == self.rank()
        return self.gather([self._chunks(output)] if is_root else [], [tensor], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        [output], is_root = outputs, opts.rootRank == self.rank()
        nothing = [output.new_empty(0)] * self.size()
        received = [output if rank == opts.rootRank else each for rank, each in enumerate(nothing)]
        return self.alltoall(received, inputs[0] if is_root else nothing)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        op = _reduction(opts)
        for output, chunks in zip(outputs, inputs):
            for rank, chunk in enumerate(self._for_each_rank(chunks)):
                total = chunk if self.size() == 1 else chunk.detach().to("cpu", copy=True)
                self._transport.reduce(total, op)
                if rank == self.rank():
                    own = total
            put(output, own)  # Last, since the output may be one of the inputs.
        return _done(outputs)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        check(*inputs)
        chunks = [self._chunks(each.contiguous()) for each in inputs]
        return self.reduce_scatter(outputs, chunks, opts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        self._transport.exchange(self._for_each_rank(outputs), self._for_each_rank(inputs))
        return _done(outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        check(tensor)
        sent = self._chunks(tensor.contiguous(), input_rows)
        return self.alltoall(self._chunks(output, output_rows), sent)

    def barrier(self, opts: Any = None) -> Work:
        self._transport.barrier()
        return _done()

    def _start_coalescing(self, device: torch.device) -> None:
        """Does nothing, since collectives run at once and are never batched."""

    def _end_coalescing(self, device: torch.device) -> Work:
        return _done([torch.empty(1, device=device)])

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return _Pending(self._transport.send(tensors[0], peer, tag))

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        return _Pending(self._transport.receive(tensors[0], peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    allreduce_coalesced = allreduce

    # The names in older torch releases.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
