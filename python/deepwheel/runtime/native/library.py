"""Loads the library, and turns its statuses into exceptions. Needs no torch."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import abi, loading

PATH = Path(__file__).with_name("deepwheel.dll" if sys.platform == "win32" else "libdeepwheel.so")

INSTRUCTION_SETS = {isa.name.removeprefix("ISA_").lower(): isa for isa in abi.Isa}
_EXCEPTIONS: dict[int, type[Exception]] = {
    abi.Status.BAD_ARGUMENT: ValueError,
    abi.Status.OUT_OF_MEMORY: MemoryError,
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = loading.load(PATH)
    if loaded.dw_abi_version() != abi.ABI_VERSION:
        raise RuntimeError(f"{PATH} belongs to another version of deepwheel. {loading.REINSTALL}")
    loaded.dw_last_error.restype = ctypes.c_char_p
    loaded.dw_cuda_images.restype = ctypes.c_char_p
    loaded.dw_optimizer_workspace.restype = ctypes.c_int64
    loaded.dw_describe.restype = loaded.dw_program_destroy.restype = None
    for name in ("dw_destroy_file_engine", "dw_free_pages", "dw_unlock_pages"):
        getattr(loaded, name).restype = None
    return loaded


def check(status: int) -> None:
    if status:
        message = library().dw_last_error().decode(errors="replace")
        raise _EXCEPTIONS.get(status, RuntimeError)(message)


def address_of(data: bytes) -> int:
    """Returns the address of the bytes, which is valid while the caller keeps `data` alive."""
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value or 0


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@dataclass(frozen=True)
class Info:
    default_instruction_set: str
    instruction_sets: tuple[str, ...]
    optimizer_calls: int
    inference_calls: int
    graph_replays: int
    quantizer_calls: int
    file_transfers: int
    checksum_calls: int


def info() -> Info:
    buffer = ctypes.create_string_buffer(abi.INFO.size)
    library().dw_describe(buffer)
    counts = abi.INFO.unpack(buffer.raw)
    default, usable = counts.pop("default_isa"), counts.pop("usable_isas")
    names = {code: name for name, code in INSTRUCTION_SETS.items() if usable >> code & 1}
    return Info(
        default_instruction_set=names[default], instruction_sets=tuple(names.values()), **counts
    )


@functools.cache
def instruction_set() -> str:
    """Returns the instruction set in use: DEEPWHEEL_ISA, or else the library's choice."""
    known, given = info(), os.environ.get("DEEPWHEEL_ISA", "")
    wanted = given.strip().lower().replace("-", "") or known.default_instruction_set
    if wanted not in known.instruction_sets:
        raise ValueError(
            f"DEEPWHEEL_ISA is {given!r}, but this processor offers only "
            f"{', '.join(known.instruction_sets)}. Choose one of those, or unset it."
        )
    return wanted
