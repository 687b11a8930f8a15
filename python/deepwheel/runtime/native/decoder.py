"""Runs whole decoder layers in one native call, which on a GPU replays a CUDA graph."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import abi, arguments, executor, library, releases
from .abi import Function
from .attention import Heads
from .kv_cache import KVBuffer
from .matmul import Matrix


class Norm(NamedTuple):
    function: Function
    eps: float
    gain: Tensor
    shift: Tensor | None = None

    def packed(self) -> bytes:
        return abi.NORM.pack(
            function=self.function,
            eps=self.eps,
            gain=arguments.values(self.gain),
            shift=arguments.values(self.shift),
        )


class Layer(NamedTuple):
    """The weights and settings of one pre-norm decoder layer, as in dw_layer."""

    attention_norm: Norm
    qkv: Sequence[Matrix]
    heads: Heads
    projection: Matrix
    mlp_norm: Norm
    activated: Matrix
    linear: Matrix | None
    activation: Function
    down: Matrix

    def matrices(self) -> list[Matrix]:
        rest = (self.projection, self.activated, self.linear, self.down)
        return [*self.qkv, *(each for each in rest if each is not None)]

    def packed(self) -> bytes:
        """Packs a dw_layer, which is valid for as long as the tensors stay where they are."""
        return abi.LAYER.pack(
            attention_norm=self.attention_norm.packed(),
            qkv=b"".join(each.packed() for each in self.qkv),
            heads=self.heads.packed(),
            projection=self.projection.packed(),
            mlp_norm=self.mlp_norm.packed(),
            activated=self.activated.packed(),
            linear=self.linear.packed() if self.linear else b"",
            activation=self.activation,
            down=self.down.packed(),
        )


@functools.lru_cache(maxsize=1024)
def workspace_bytes(layer: bytes, rows: int) -> int:
    """Returns the scratch memory that a layer needs. Raises ValueError if its parts do not fit."""
    size = ctypes.c_int64()
    library.check(
        library.library().dw_decode_workspace(layer, ctypes.c_int64(rows), ctypes.byref(size))
    )
    return size.value


class Step(NamedTuple):
    """One decode step through consecutive layers, each with its KV cache buffer."""

    hidden: Tensor  # [batch, count, width]
    tokens: bytes
    layers: Sequence[bytes]
    kv_buffers: Sequence[KVBuffer]

    def new_outputs(self) -> Tensor:
        # Unlike an inference tensor, a normal one counts the changes that are made to it.
        with torch.inference_mode(False):
            shape = (len(self.layers), *self.hidden.shape)
            return torch.empty(shape, dtype=self.hidden.dtype, device=self.hidden.device)

    def workspace_bytes(self) -> int:
        rows = self.hidden.shape[0] * self.hidden.shape[1]
        return max(workspace_bytes(layer, rows) for layer in self.layers)

    def run(self, hidden: Tensor, outputs: Tensor, workspace: Tensor, replay: int = 0) -> None:
        layers, caches = (
            b"".join(self.layers),
            b"".join([kv_buffer.packed for kv_buffer in self.kv_buffers]),
        )
        job = abi.DECODING.pack(
            tokens=self.tokens,
            layers=library.address_of(layers),
            caches=library.address_of(caches),
            layer_count=len(self.layers),
            input=arguments.values(hidden),
            outputs=arguments.values(outputs),
            workspace=workspace.data_ptr(),
            workspace_bytes=workspace.numel(),
            replay=replay,
        )
        arguments.call("dw_decode", job, hidden.device)


def _destroy_replay(handle: int, process: int) -> None:
    if os.getpid() == process:  # A forked child cannot use CUDA.
        releases.release(lambda: library.library().dw_destroy_replay(ctypes.c_void_p(handle)))


class _Graph:
    """A CUDA graph of a step, with the buffers that it points at."""

    def __init__(self, step: Step, size: int) -> None:
        self.hidden, self.outputs = step.new_outputs()[0], step.new_outputs()
        self.workspace = torch.empty(size, dtype=torch.uint8, device=step.hidden.device)
        self.handle = library.library().dw_create_replay() or 0
        releases.watch_the_collector()
        weakref.finalize(self, _destroy_replay, self.handle, os.getpid()).atexit = False


class Decoder:
    """Runs decode steps. On a GPU, a step like the one before it replays a CUDA graph."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._graph: tuple[object, _Graph] | None = None

    def run(self, step: Step) -> Tensor:
        """Runs the step, and returns every layer's output."""
        hidden, outputs, size = step.hidden, step.new_outputs(), step.workspace_bytes()
        if len(step.layers) > 1 and self._replay(step, outputs, size):
            return outputs
        workspace = torch.empty(size, dtype=torch.uint8, device=hidden.device)
        step.run(hidden.contiguous(), outputs, workspace)
        return outputs

    def _replay(self, step: Step, outputs: Tensor, size: int) -> bool:
        hidden = step.hidden
        where = executor.executor(hidden.device)
        # Someone else's graph would outlive our buffers.
        is_captured = hidden.is_cuda and torch.cuda.is_current_stream_capturing()
        if not executor.is_on_gpu(where) or is_captured or not self._lock.acquire(blocking=False):
            return False
        try:
            # The stream is part of the key, since only its order keeps steps from overlapping.
            key = where, outputs.shape, outputs.dtype, size
            if self._graph is None or self._graph[0] != key:
                self._graph = key, _Graph(step, size)
            graph = self._graph[1]
            step.run(graph.hidden.copy_(hidden), graph.outputs, graph.workspace, graph.handle)
            outputs.copy_(graph.outputs)
        finally:
            self._lock.release()
        return True
