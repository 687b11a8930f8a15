"""Packs a batch's tensors into the array of dw_parameter that an optimizer step takes.

With thousands of small tensors, asking each for its address, size, type, layout and device takes
longer than the step. So where torch offers DLPack's C interface, the library does the asking.
"""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .. import abi, objects
from ..abi import CPU
from ..executor import gpu_of
from ..extents import all_fit
from ..tensors import DTYPE_CODES, DeviceError, owns_its_values
from .batch import Batch
from .moments import BLOCKS, bytes_for

# The field of dw_parameter that points at each of a batch's operands.
_FIELDS = {"param": "param", "grad": "grad", "exp_avg": "mean", "exp_avg_sq": "square"}
_TYPE_FIELDS = {"param": "param_type", "grad": "grad_type"}  # The moments share state_type.
_ITEM_SIZES = bytes.maketrans(
    bytes(DTYPE_CODES.values()), bytes(dtype.itemsize for dtype in DTYPE_CODES)
)
_BLOCK_CODES = {torch.uint8: abi.Dtype.INT8}


class _Column(NamedTuple):
    addresses: list[int]
    sizes: list[int]
    dtypes: list[int]


def _describe(name: str, tensors: Sequence[Tensor]) -> _Column:
    codes = _BLOCK_CODES if name == BLOCKS else DTYPE_CODES
    return _Column(
        list(map(Tensor.data_ptr, tensors)),
        list(map(Tensor.numel, tensors)),
        list(map(codes.__getitem__, map(attrgetter("dtype"), tensors))),
    )


def _pack_columns(batch: Batch, columns: dict[str, _Column]) -> bytes:
    def addresses(name: str) -> Iterable[int]:
        name = batch.state_keys[0] if name == batch.rule.moments[0] else name
        return columns[name].addresses if name in columns else repeat(0)

    return abi.PARAMETER.pack_array(
        **{field: addresses(name) for name, field in _FIELDS.items()},
        copy=addresses("copy"),
        size=columns["param"].sizes,
        step=batch.steps,
        group=batch.groups,
        param_type=columns["param"].dtypes,
        grad_type=columns["grad"].dtypes,
        state_type=columns[batch.state_keys[0]].dtypes,
        copy_type=columns["copy"].dtypes if "copy" in columns else repeat(0),
    )


def pack(batch: Batch, operands: dict[str, list[Tensor]], copies: Sequence[Tensor | None]) -> bytes:
    """Packs checked tensors, which take the place of the batch's own."""
    columns = {name: _describe(name, tensors) for name, tensors in operands.items()}
    columns["copy"] = _Column(
        [0 if copy is None else copy.data_ptr() for copy in copies],
        [],
        [0 if copy is None else DTYPE_CODES[copy.dtype] for copy in copies],
    )
    return _pack_columns(batch, columns)


def pick(packed: bytes, chosen: Iterable[int]) -> bytes:
    size = abi.PARAMETER.size
    return b"".join(packed[row * size : (row + 1) * size] for row in chosen)


def without_values(batch: Batch, chosen: Iterable[int]) -> bytes:
    """Packs the chosen rows as empty tensors, so that a step over them changes nothing."""
    zeros = dict.fromkeys(abi.PARAMETER.codes, 0)
    return b"".join(
        abi.PARAMETER.pack(**{**zeros, "step": batch.steps[row], "group": batch.groups[row]})
        for row in chosen
    )


def _all_fit(batch: Batch, packed: bytes) -> bool:
    """Whether every tensor lies within its storage. Sizes and types are read from the table."""
    row, offset_of = abi.PARAMETER.size, abi.PARAMETER.offset_of
    words = memoryview(packed)[: row * len(batch)].cast("q")
    sizes = words[offset_of("size") // words.itemsize :: row // words.itemsize].tolist()
    for name, tensors in batch.operands.items():
        types = packed[offset_of(_TYPE_FIELDS.get(name, "state_type")) :: row]
        if name == BLOCKS:
            is_within = all_fit(tensors, [*map(bytes_for, sizes)], bytes([1]) * len(sizes))
        else:
            is_within = all_fit(tensors, sizes, types.translate(_ITEM_SIZES))
        if not is_within:
            return False
    return True


def _read_in_python(batch: Batch, device: torch.device) -> bytes | None:
    columns: dict[str, _Column] = {}
    for name, tensors in batch.operands.items():
        if list(map(attrgetter("device"), tensors)).count(device) < len(tensors):
            return None
        if not all(map(Tensor.is_contiguous, tensors)):
            return None
        columns[name] = column = _describe(name, tensors)
        sizes = columns["param"].sizes
        if column.sizes != ([*map(bytes_for, sizes)] if name == BLOCKS else sizes):
            return None
    moments = [columns[name].dtypes for name in batch.state_keys]
    packed = _pack_columns(batch, columns)
    return packed if moments[0] == moments[-1] and _all_fit(batch, packed) else None


def _read_in_library(api: int, batch: Batch, device: torch.device) -> bytes | None:
    steps, groups = array("q", batch.steps), array("q", batch.groups)
    ids = {name: id(tensors) for name, tensors in batch.operands.items()}
    lists = abi.TENSOR_LISTS.pack(
        get_item=objects.GET_FROM_LIST,
        dlpack_exchange_api=api,
        storages=objects.storage_api(),
        params=ids["param"],
        grads=ids["grad"],
        means=ids.get("exp_avg", 0),
        squares=ids.get("exp_avg_sq", 0),
        steps=steps.buffer_info()[0],
        groups=groups.buffer_info()[0],
        count=len(batch),
        gpu=gpu_of(device),
    )
    rows = bytearray(abi.PARAMETER.size * len(batch) + 1)  # An empty buffer has no address.
    read = objects.holding_the_gil("dw_read_parameters", 2)
    is_ready = read(lists, ctypes.addressof(ctypes.c_char.from_buffer(rows)))
    packed = bytes(rows)
    return packed if is_ready and (objects.storage_api() or _all_fit(batch, packed)) else None


def _reader() -> Callable[[Batch, torch.device], bytes | None]:
    api = objects.dlpack_api()
    return _read_in_python if api is None else functools.partial(_read_in_library, api)


def pack_if_ready(batch: Batch) -> tuple[bytes, torch.device] | None:
    """Packs the batch as it is, or returns None if a tensor is wrong or needs a copy."""
    kinds = set().union(*(map(type, tensors) for tensors in batch.operands.values()))
    if set(map(type, batch.copies)) - {type(None)} or not all(map(owns_its_values, kinds)):
        return None
    device = batch.operands["param"][0].device if batch else torch.device("cpu")
    try:
        if gpu_of(device) != CPU and batch.cpu_only:
            return None
        packed = (_read_in_python if BLOCKS in batch.operands else _reader())(batch, device)
    except (BufferError, DeviceError, KeyError, RuntimeError):  # another device, dtype or layout
        return None
    return (packed, device) if packed is not None else None
