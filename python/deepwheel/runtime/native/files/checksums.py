"""Checksums of a tensor's bytes: zlib's CRC-32, which can copy them too, and a quicker hash."""

from __future__ import annotations

import ctypes
import operator

import torch
from torch import Tensor

from .. import abi
from ..executor import executor
from ..library import check, library
from ..tensors import DeviceError, with_memory


def _check_bytes(name: str, tensor: Tensor) -> None:
    if with_memory(name, tensor).dtype != torch.uint8:
        raise TypeError(f"{name} is {tensor.dtype}, but must be uint8. Pass .view(torch.uint8).")
    if not tensor.is_cpu:
        raise DeviceError(f"{name} is on {tensor.device}. Move it to the CPU.")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} is not contiguous. Pass a contiguous tensor.")


def _checked_crc(crc: int) -> int:
    try:
        value = operator.index(crc)
    except TypeError:
        raise TypeError(f"crc must be an integer, not {type(crc).__name__}") from None
    if not 0 <= value < 2**32:
        raise ValueError(
            f"crc is {value}, but must be from 0 to 2**32 - 1. Pass 0, or an earlier call's result."
        )
    return value


def _run(source: Tensor, destination: int, crc: int, is_streaming: bool) -> int:
    job = abi.CRC32_JOB.pack(
        source=source.data_ptr(),
        destination=destination,
        bytes=source.nbytes,
        crc=_checked_crc(crc),
        is_streaming=is_streaming,
    )
    result = ctypes.c_uint32()
    check(library().dw_crc32(job, executor(source.device), ctypes.byref(result)))
    return result.value


def fingerprint(data: Tensor) -> int:
    """Returns a hash in the range of int64, which holds only within this process."""
    _check_bytes("data", data)
    result, address = ctypes.c_int64(), ctypes.c_void_p(data.data_ptr())
    size, where = ctypes.c_int64(len(data)), executor(data.device)
    check(library().dw_fingerprint(address, size, where, ctypes.byref(result)))
    return result.value


def is_fast() -> bool:
    return bool(library().dw_has_fast_crc32())


def crc32(data: Tensor, crc: int) -> int:
    _check_bytes("data", data)
    return _run(data, destination=0, crc=crc, is_streaming=False)


def copy_crc32(dst: Tensor, src: Tensor, crc: int, is_streaming: bool) -> int:
    _check_bytes("dst", dst)
    _check_bytes("src", src)
    if dst.nbytes != src.nbytes:
        raise ValueError(
            f"dst has {dst.nbytes} bytes, but src has {src.nbytes}. Slice them to one size."
        )
    return _run(src, dst.data_ptr(), crc, is_streaming)
