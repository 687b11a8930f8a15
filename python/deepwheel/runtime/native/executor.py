"""Says where and how a native call runs."""

from __future__ import annotations

import struct

import torch

from . import library, threads

_EXECUTOR = struct.Struct("=iiiiQ")


def executor() -> bytes:
    source = threads.thread_source()
    isa = library.INSTRUCTION_SETS[library.instruction_set()]
    return _EXECUTOR.pack(isa, torch.get_num_threads(), source.code, 0, source.entry)
