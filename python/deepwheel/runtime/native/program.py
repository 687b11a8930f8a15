"""Runs a list of steps through a model's layers in one native call, on a GPU as a CUDA graph."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments, executor, library, releases
from .abi import Function, StepKind
from .attention import Heads
from .matmul import FEW_ROWS, Matrix
from .rowwise import Norm

_ALIGNMENT = 64

# The most new tokens in a run. It bounds the workspace, and how long Ctrl-C has to wait.
MOST_ROWS = 1024


class Step(NamedTuple):
    """One step, as in dw_program_step. Buffer 0 is the input, and N + 1 is step N's result."""

    kind: StepKind
    input: int
    residual: int = abi.NO_BUFFER
    is_output: bool = False
    norm: Norm | None = None
    matrices: Sequence[Matrix] = ()
    linear: Matrix | None = None
    activation: Function = Function.IDENTITY
    heads: Heads | None = None

    def packed(self) -> bytes:
        return abi.PROGRAM_STEP.pack(
            kind=self.kind,
            input=self.input,
            residual=self.residual,
            is_output=self.is_output,
            norm=self.norm.packed() if self.norm else b"",
            matrices=b"".join(each.packed() for each in self.matrices),
            linear=self.linear.packed() if self.linear else b"",
            activation=self.activation,
            heads=self.heads.packed() if self.heads else b"",
        )


def _destroy(handle: int, process: int) -> None:
    if os.getpid() == process:  # A forked child cannot use CUDA.
        releases.release(lambda: library.library().dw_program_destroy(ctypes.c_void_p(handle)))


class Program:
    """A checked program. It holds no tensor, so its caller keeps the weights where they were."""

    def __init__(self, steps: Sequence[Step], width: int, device: torch.device) -> None:
        """Raises ValueError if the steps do not fit together."""
        packed, handle = b"".join(each.packed() for each in steps), ctypes.c_void_p()
        source = abi.PROGRAM_SOURCE.pack(
            steps=library.address_of(packed), step_count=len(steps), width=width
        )
        library.check(library.library().dw_program_create(source, ctypes.byref(handle)))
        self._handle, self._device = handle.value or 0, device
        weakref.finalize(self, _destroy, self._handle, os.getpid()).atexit = False
        if device.type != "cpu":
            releases.watch_the_collector()
        self._lock = threading.Lock()
        self._kept: tuple[bytes, Tensor] | None = None  # a stream, and its graphs' workspace

    def _new_workspace(self, rows: int) -> Tensor:
        size = ctypes.c_int64()
        handle, count = ctypes.c_void_p(self._handle), ctypes.c_int64(rows)
        library.check(library.library().dw_program_workspace(handle, count, ctypes.byref(size)))
        return torch.empty(size.value + _ALIGNMENT, dtype=torch.uint8, device=self._device)

    def runner(self, rows: int, outputs: Tensor) -> Callable[[Tensor, bytes, bytes], None]:
        """Returns a function that runs the program on so many new tokens, on the current stream.

        It takes an input, and arrays of dw_tokens and dw_kv_cache. The tensors are contiguous.
        """
        # Someone else's graph would outlive a workspace that we keep.
        may_replay = not (outputs.is_cpu or torch.cuda.is_current_stream_capturing())
        workspace = self._kept_workspace() if may_replay else self._new_workspace(rows)
        pack = functools.partial(
            abi.RUN.pack,
            program=self._handle,
            outputs=arguments.values(outputs),
            workspace=-(-workspace.data_ptr() // _ALIGNMENT) * _ALIGNMENT,
            workspace_bytes=workspace.numel() - _ALIGNMENT,
            may_replay=may_replay,
        )
        lock = self._lock if may_replay else contextlib.nullcontext()

        def run(kept_alive: object, hidden: Tensor, tokens: bytes, caches: bytes) -> None:
            job = pack(
                tokens=library.address_of(tokens),
                token_count=len(tokens) // abi.TOKENS.size,
                caches=library.address_of(caches),
                cache_count=len(caches) // abi.KV_CACHE.size,
                input=arguments.values(hidden),
            )
            with lock:
                arguments.call("dw_program_run", job, self._device)

        return functools.partial(run, (workspace, outputs))

    def _kept_workspace(self) -> Tensor:
        """Returns the current stream's. Only a stream's order keeps runs from overlapping in it."""
        where, kept = executor.executor(self._device), self._kept
        if kept is None or kept[0] != where:
            kept = self._kept = where, self._new_workspace(FEW_ROWS["cuda"])
        return kept[1]
