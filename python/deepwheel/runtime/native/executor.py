"""Chooses where a native call runs: on a GPU's current stream, or on the CPU's threads."""

from __future__ import annotations

import torch

from . import abi, library, releases, threads
from .abi import CPU
from .tensors import DeviceError


def is_supported(device: torch.device) -> bool:
    # ROCm's tensors say "cuda" too.
    return device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)


def gpu_of(device: torch.device, name: str = "a tensor") -> int:
    """Returns CUDA's ordinal for the device, which is torch's index, or CPU."""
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
    return abi.EXECUTOR.pack(
        isa=0, threads=0, thread_source=0, gpu=gpu, openmp_entry=0, stream=stream
    )


def executor(device: torch.device) -> bytes:
    """Packs the dw_executor of a call on that device, which is about to be made."""
    releases.catch_up()
    if (gpu := gpu_of(device)) != CPU:
        # torch.cuda.current_stream() would make a Stream object, which takes microseconds.
        return on_gpu(gpu, torch._C._cuda_getCurrentRawStream(gpu))
    source = threads.thread_source()
    return abi.EXECUTOR.pack(
        isa=library.INSTRUCTION_SETS[library.instruction_set()],
        threads=torch.get_num_threads(),
        thread_source=source.code,
        gpu=CPU,
        openmp_entry=source.entry,
        stream=0,
    )
