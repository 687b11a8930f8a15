"""Queries the library and the NVIDIA driver about GPUs. It does not need torch."""

from __future__ import annotations

import ctypes
from typing import Any

from . import abi
from .library import check, library


def cuda_images() -> list[str]:
    """Lists the library's CUDA images, such as sm_80. It does not load the driver."""
    names: bytes = library().dw_cuda_images()
    return names.decode().split()


def _gpu(ordinal: int) -> dict[str, Any]:
    buffer = ctypes.create_string_buffer(abi.GPU.size)
    check(library().dw_describe_gpu(ordinal, buffer))
    gpu = abi.GPU.unpack(buffer.raw)
    name, image = (
        gpu[key].partition(b"\0")[0].decode(errors="replace") for key in ("name", "image")
    )
    return {"name": name, "capability": f"{gpu['capability'] / 10:.1f}", "image": image or None}


def survey() -> tuple[str, list[dict[str, Any]]]:
    """Returns the newest CUDA version that the driver supports, and its GPUs.

    Raises if the driver is missing or too old.
    """
    version, count = ctypes.c_int32(), ctypes.c_int32()
    check(library().dw_describe_driver(ctypes.byref(version), ctypes.byref(count)))
    major, minor = divmod(version.value // 10, 100)
    return f"{major}.{minor}", [_gpu(ordinal) for ordinal in range(count.value)]
