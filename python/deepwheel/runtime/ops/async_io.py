"""The async_io op: reads, writes and checksums tensors. It raises where stock returns -1."""

from __future__ import annotations

import errno
import operator
import weakref

from torch import Tensor

from ..native.files import checksums, locked, tensor_files
from ..native.files.transfers import File, TransferError
from ..native.tensors import bytes_of, check_writable, with_memory


class _LockedMemoryError(MemoryError, RuntimeError):
    """A buffer could not be allocated. DeepSpeed catches RuntimeError there, and does without."""


def _is_async(given: bool | None, keywords: dict[str, bool]) -> bool:
    """Returns the `async` argument, whose name Python allows only as a key of **keywords."""
    if keywords.keys() != ({"async"} if given is None else set()):
        raise TypeError("The arguments are buffer, filename, validate, async and file_offset")
    return keywords.get("async", bool(given))


class aio_handle:
    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        sizes = [operator.index(each) for each in (block_size, queue_depth, intra_op_parallelism)]
        self._block_size, self._queue_depth, self._threads = sizes
        self._single_submit, self._overlap_events = bool(single_submit), bool(overlap_events)
        self._files = tensor_files.TensorFiles(*sizes)
        self._lock, self._requests = self._files.queue.lock, 0
        weakref.finalize(self, self._files.queue.close)  # At exit too.

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._threads

    get_thread_count = get_intra_op_parallelism  # its name before DeepSpeed 0.15.2

    def get_alignment(self) -> int:
        """Returns the alignment by which DeepSpeed sizes its buffers. Our engine needs none."""
        return 512 * self._threads

    def _move(
        self, buffer: Tensor, file: File, is_write: bool, validate: bool, offset: int
    ) -> None:
        """Runs one transfer and waits for it, without counting it as a request."""
        with self._lock:
            self._files.start(buffer, file, is_write, offset)
            try:
                self._files.finish()
            except TransferError:
                self._requests = 0
                raise
        if validate and not tensor_files.matches(buffer, file, offset):
            message = f"{file!s} differs from the buffer. Check that nothing else changes either."
            raise TransferError(errno.EIO, message, file)

    def _request(
        self, buffer: Tensor, file: File, is_write: bool, validate: bool, later: bool, offset: int
    ) -> int:
        with self._lock:
            if validate:
                self._move(buffer, file, is_write, validate, offset)
            else:
                self._files.start(buffer, file, is_write, offset)
            self._requests += 1
            return 0 if later else self.wait()

    def wait(self) -> int:
        """Returns the number of requests since the last wait, or raises the first failure."""
        with self._lock:
            self._files.queue.settle()
            count, self._requests = self._requests, 0
            self._files.finish()
            return count

    def read(self, buffer: Tensor, filename: File, validate: bool, file_offset: int = 0) -> int:
        self._move(buffer, filename, False, validate, file_offset)
        return 0

    def write(self, buffer: Tensor, filename: File, validate: bool, file_offset: int = 0) -> int:
        self._move(buffer, filename, True, validate, file_offset)
        return 0

    def pread(
        self,
        buffer: Tensor,
        filename: File,
        validate: bool,
        is_async: bool | None = None,
        file_offset: int = 0,
        **keywords: bool,
    ) -> int:
        later = _is_async(is_async, keywords)
        return self._request(buffer, filename, False, validate, later, file_offset)

    def pwrite(
        self,
        buffer: Tensor,
        filename: File,
        validate: bool,
        is_async: bool | None = None,
        file_offset: int = 0,
        **keywords: bool,
    ) -> int:
        later = _is_async(is_async, keywords)
        return self._request(buffer, filename, True, validate, later, file_offset)

    def sync_pread(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, False, file_offset)

    def sync_pwrite(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pwrite(buffer, filename, False, False, file_offset)

    def async_pread(self, buffer: Tensor, filename: File, file_offset: int = 0) -> int:
        return self.pread(buffer, filename, False, True, file_offset)

    def async_pwrite(
        self,
        buffer: Tensor,
        filename: File | None = None,
        file_offset: int = 0,
        *,
        fd: int | None = None,
    ) -> int:
        file = fd if filename is None else filename
        if file is None or (fd is not None and filename is not None):
            raise TypeError("async_pwrite() takes either filename or fd")
        return self.pwrite(buffer, file, False, True, file_offset)

    def new_cpu_locked_tensor(
        self,
        num_elem: int,
        example_tensor: Tensor | None = None,
        *,
        example_tenosr: Tensor | None = None,  # DeepSpeed's spelling
    ) -> Tensor:
        example = example_tenosr if example_tensor is None else example_tensor
        if not isinstance(example, Tensor):
            raise TypeError("new_cpu_locked_tensor() needs an example tensor, for its dtype")
        try:
            return locked.zeros(num_elem, example.dtype)
        except MemoryError as error:
            raise _LockedMemoryError(*error.args) from None

    def free_cpu_locked_tensor(self, tensor: Tensor) -> bool:
        return locked.unlock(tensor.data_ptr())

    def is_pinned(self, buffer: Tensor) -> bool:
        return locked.is_pinned(buffer)


def aio_read(
    buffer: Tensor, file: File, block: int, depth: int, single: bool, overlap: bool, validate: bool
) -> int:
    return aio_handle(block, depth, single, overlap).read(buffer, file, validate)


def aio_write(
    buffer: Tensor, file: File, block: int, depth: int, single: bool, overlap: bool, validate: bool
) -> int:
    return aio_handle(block, depth, single, overlap).write(buffer, file, validate)


def deepspeed_memcpy(dest: Tensor, src: Tensor) -> int:
    check_writable("dest", with_memory("dest", dest))
    values = bytes_of(src, "src")
    if dest.nbytes != src.nbytes:
        raise ValueError(f"dest has {dest.nbytes} bytes, but src has {src.nbytes}")
    dest.detach().copy_(values.clone().view(dest.dtype).view(dest.shape))
    return 0


def has_fast_crc32() -> bool:
    """Returns whether the processor has CRC instructions. Without them, crc32() uses tables."""
    return checksums.is_fast()


def crc32(data: Tensor, crc: int = 0) -> int:
    """Returns `zlib.crc32(data, crc)` of a contiguous uint8 tensor on the CPU."""
    return checksums.crc32(data, crc)


def copy_crc32(dst: Tensor, src: Tensor, crc: int = 0, nt: bool = False) -> int:
    """Copies `src` to `dst`, and returns `crc32(src, crc)`. `nt` asks for non-temporal stores."""
    return checksums.copy_crc32(dst, src, crc, is_streaming=bool(nt))
