"""Moves a tensor's values, in row-major order, to or from a file."""

from __future__ import annotations

import ctypes
import errno
import operator
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..extents import ExtentError, check_extent
from ..tensors import with_memory
from . import holds
from .file_queue import FileQueue
from .transfers import File, Transfer, TransferError

# For tensors that are on a GPU or not contiguous: the most that is held in copies at a time.
STAGING_BYTES = 64 << 20


def _is_usable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Splits a tensor into views in row-major order, each of at most STAGING_BYTES."""
    if tensor.nbytes <= STAGING_BYTES:
        yield tensor
    elif rows := STAGING_BYTES // tensor[0].nbytes:
        yield from tensor.split(rows)  # type: ignore[no-untyped-call]
    else:
        for row in tensor:
            yield from pieces(row)


def _on_host(piece: Tensor) -> Tensor:
    return torch.empty(piece.shape, dtype=piece.dtype, device="cpu")


@torch.inference_mode()  # which may write to any tensor
def _copy(destination: Tensor, source: Tensor) -> None:
    destination.copy_(source)


def _copy_back(piece: Tensor, copy: Tensor) -> None:
    try:
        check_extent("buffer", piece)
    except ExtentError:
        message = "A buffer's storage was freed or shrunk during a read. Call wait() before that."
        raise TransferError(errno.EFAULT, message) from None
    _copy(piece, copy)


class TensorFiles:
    def __init__(self, block_size: int, queue_depth: int, threads: int) -> None:
        self.queue = FileQueue(block_size, queue_depth, threads)
        self._staged_bytes = 0

    def start(self, buffer: Tensor, file: File, is_write: bool, offset: int) -> None:
        tensor, offset = with_memory("buffer", buffer).detach(), operator.index(offset)
        if _is_usable(tensor) and holds.is_possible():
            self.queue.start(self._transfer(tensor, file, is_write, offset))
            return
        if not is_write and any(n > 1 and not s for n, s in zip(tensor.shape, tensor.stride())):
            raise ValueError("buffer is expanded, so its values share memory. Read into a clone.")
        for piece in pieces(tensor):
            if self._staged_bytes + piece.nbytes > STAGING_BYTES:
                self.queue.settle()
                self._staged_bytes = 0
            self._staged_bytes += piece.nbytes
            self._start_staged(piece, file, is_write, offset)
            offset += piece.nbytes

    def _start_staged(self, piece: Tensor, file: File, is_write: bool, offset: int) -> None:
        copy = _on_host(piece)
        if is_write:
            _copy(copy, piece)
        copy_back = None if is_write else partial(_copy_back, piece, copy)
        self.queue.start(self._transfer(copy, file, is_write, offset), copy_back)

    @staticmethod
    def _transfer(tensor: Tensor, file: File, is_write: bool, offset: int) -> Transfer:
        hold = holds.Hold(tensor)
        try:
            return Transfer(file, is_write, offset, tensor.data_ptr(), tensor.nbytes, hold.release)
        except BaseException:
            hold.release()
            raise

    def finish(self) -> None:
        self._staged_bytes = 0
        self.queue.finish()


def matches(buffer: Tensor, path: File, offset: int) -> bool:
    """Returns whether the file holds the buffer's bytes, as Python's own file I/O reads it."""
    with open(path, "rb", closefd=not isinstance(path, int)) as file:
        file.seek(offset)
        for piece in pieces(buffer.detach()):
            _copy(copy := _on_host(piece), piece)
            if file.read(copy.nbytes) != ctypes.string_at(copy.data_ptr(), copy.nbytes):
                return False
    return True
