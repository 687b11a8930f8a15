"""Lets the library read Python's dicts and torch's tensors, which it does faster than Python can.

It links to neither: it is given the functions to call, and keeps the GIL while it does.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import Tensor

from . import abi, library

GET_FROM_LIST = library.address_of_function(ctypes.pythonapi.PyList_GetItem)
_GET_FROM_DICT = library.address_of_function(ctypes.pythonapi.PyDict_GetItem)
_GET_NEXT = library.address_of_function(ctypes.pythonapi.PyDict_Next)
_GET_SIZE = library.address_of_function(ctypes.pythonapi.PyObject_Size)
_NO_BYTES = ctypes.c_char * 0


def _address_of(buffer: bytearray) -> int:
    return ctypes.addressof(_NO_BYTES.from_buffer(buffer))


@functools.cache
def holding_the_gil(name: str, arguments: int) -> Callable[..., int]:
    """Returns a function of the library that takes pointers, and returns whether it succeeded."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * arguments)
    return signature((name, library.library()))


@functools.cache
def dlpack_api() -> int | None:
    """Returns the address of torch's DLPackExchangeAPI, or None if it has none of version 1."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    try:
        api: int = open_capsule(torch.Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    except (AttributeError, ValueError):  # an older torch
        return None
    return api if ctypes.c_uint32.from_address(api).value == 1 else None


@functools.cache
def storage_api() -> bytes:
    """Returns a dw_storage_api, which is empty if torch lacks those functions, as before 2.14."""
    names = {
        "open": "torch_tensor_from_pyobject",
        "bytes": "aoti_torch_get_storage_size",
        "offset": "aoti_torch_get_storage_offset",
        "close": "aoti_torch_delete_tensor_object",
    }
    try:
        # Both are loaded. Only Linux finds a symbol through the module that depends on its library.
        loaded = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
        found = {field: library.address_of_function(loaded[name]) for field, name in names.items()}
    except (AttributeError, OSError):
        return b""
    return abi.STORAGE_API.pack(**found)


class Entries:
    """Entries of dicts, and sizes of containers, as they were when they were added."""

    def __init__(self) -> None:
        self._kept: list[object] = []  # whose addresses the entries hold
        self._packed = bytearray()

    def add(self, owner: dict[Any, Any], key: object) -> None:
        """Adds an entry, which may be absent. If it is a dict, its size counts too."""
        value, keys = dict.get(owner, key), [*dict.keys(owner), key]
        place = keys.index(key)
        key = keys[place]  # The dict's own string may be another object.
        self._kept += owner, key, value
        self._packed += abi.ENTRY.pack(
            dict=id(owner),
            key=id(key),
            value=id(value) if key in owner else 0,
            size=len(value) if isinstance(value, dict) else -1,
            place=place,
        )

    def add_size(self, container: Sized) -> None:
        self._kept.append(container)
        self._packed += abi.ENTRY.pack(
            dict=0, key=0, value=id(container), size=len(container), place=0
        )

    def hold(self) -> bool:
        """Whether each entry is still the same object, and each size the same."""
        entries = abi.ENTRIES.pack(
            get_item=_GET_FROM_DICT,
            get_next=_GET_NEXT,
            get_size=_GET_SIZE,
            entries=_address_of(self._packed),
            count=len(self._packed) // abi.ENTRY.size,
        )
        return bool(holding_the_gil("dw_entries_hold", 1)(entries))


def locate(tensors: list[Tensor]) -> object:
    """Returns a value that changes with any tensor's address, type, shape or strides.

    It raises for a tensor that has no memory of its own.
    """
    if (api := dlpack_api()) is not None:
        given = abi.TENSOR_LIST.pack(
            get_item=GET_FROM_LIST, dlpack_exchange_api=api, tensors=id(tensors), count=len(tensors)
        )
        found = bytearray(abi.LOCATION.size * len(tensors))
        if holding_the_gil("dw_locate_tensors", 2)(given, _address_of(found)):
            return found
    readers = Tensor.data_ptr, Tensor.size, Tensor.stride, lambda tensor: tensor.dtype
    return [[*map(read, tensors)] for read in readers]
