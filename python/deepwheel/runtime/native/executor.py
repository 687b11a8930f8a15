"""Says where and how a native call runs."""

from __future__ import annotations

import struct

import torch

from . import library, threads
from .tensors import DeviceError

CPU = -1

_EXECUTOR = struct.Struct("=iiiiQQ")


def is_supported(device: torch.device) -> bool:
    # ROCm's tensors say "cuda" too.
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def gpu_of(device: torch.device, name: str = "a tensor") -> int:
    """CUDA's ordinal, which is torch's index, or CPU."""
    if device.type == "cpu":
        return CPU
    if not is_supported(device):
        kind = "an AMD GPU (ROCm)" if device.type == "cuda" else device
        raise DeviceError(
            f"{name} is on {kind}, but deepwheel runs only on CPUs and NVIDIA GPUs. "
            "Move or offload the work to the CPU, or use torch's own form of it."
        )
    return device.index


def on_gpu(gpu: int, stream: int) -> bytes:
    return _EXECUTOR.pack(0, 0, 0, gpu, 0, stream)


def is_on_gpu(where: bytes) -> bool:
    return bool(_EXECUTOR.unpack(where)[3] != CPU)


def executor(device: torch.device) -> bytes:
    if (gpu := gpu_of(device)) != CPU:
        return on_gpu(gpu, torch.cuda.current_stream(gpu).cuda_stream)
    source = threads.thread_source()
    isa = library.INSTRUCTION_SETS[library.instruction_set()]
    return _EXECUTOR.pack(isa, torch.get_num_threads(), source.code, CPU, source.entry, 0)
