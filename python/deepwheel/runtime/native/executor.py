"""Says where and how a native call runs."""

from __future__ import annotations

import struct

import torch

from . import library, threads
from .tensors import DeviceError

CPU = -1

_EXECUTOR = struct.Struct("=iiiiQQ")


def gpu_of(device: torch.device, name: str = "a tensor") -> int:
    """CUDA's ordinal, which is torch's index, or CPU."""
    if device.type == "cpu":
        return CPU
    # ROCm's tensors say "cuda" too.
    if device.type != "cuda" or torch.version.hip is not None:
        kind = "an AMD GPU (ROCm)" if device.type == "cuda" else device
        raise DeviceError(
            f"{name} is on {kind}, but deepwheel runs only on CPUs and NVIDIA GPUs. "
            "Offload the optimizer to the CPU, or use one of torch's."
        )
    return device.index


def on_gpu(gpu: int, stream: int) -> bytes:
    return _EXECUTOR.pack(0, 0, 0, gpu, 0, stream)


def executor(device: torch.device) -> bytes:
    if (gpu := gpu_of(device)) != CPU:
        return on_gpu(gpu, torch.cuda.current_stream(gpu).cuda_stream)
    source = threads.thread_source()
    isa = library.INSTRUCTION_SETS[library.instruction_set()]
    return _EXECUTOR.pack(isa, torch.get_num_threads(), source.code, CPU, source.entry, 0)
