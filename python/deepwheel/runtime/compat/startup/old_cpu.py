"""Lets old DeepSpeed releases, which assume a GPU or Intel's packages, run on any CPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..patching import Function, replace, substitute_import, wrap

_ONECCL = "oneccl_bindings_for_pytorch"
_OTHER_DEVICES = ("intel_extension_for_deepspeed", "torch_npu", "habana_frameworks")


def _wants_plain_cpu() -> bool:
    if find_spec("intel_extension_for_pytorch"):
        return False
    if "DS_ACCELERATOR" in os.environ:
        return os.environ["DS_ACCELERATOR"] == "cpu"
    return not any(map(find_spec, _OTHER_DEVICES)) and not torch.cuda.is_available()


def find_cpu(module: Any) -> None:
    """Selects the CPU accelerator when there is no other device, or DS_ACCELERATOR asks for it.

    Old releases choose CUDA when they find nothing, and refuse the CPU without Intel's extension.
    """

    @wrap(module, "get_accelerator")
    def _(original: Function) -> Any:
        if module.ds_accelerator is None and _wants_plain_cpu():
            from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

            module.ds_accelerator = CPU_Accelerator()
        elif module.ds_accelerator is None and os.environ.get("DS_ACCELERATOR") == "cuda":
            from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator

            module.ds_accelerator = CUDA_Accelerator()  # 0.12.6 would recurse without end.
        return original()


def need_no_oneccl(module: ModuleType) -> Callable[[], None] | None:
    """Makes the CPU accelerator use gloo when Intel's oneCCL is not installed.

    Old releases import oneCCL, and know no other backend.
    """
    if find_spec(_ONECCL):
        return None
    substitute_import(module, _ONECCL, None)

    def use_gloo() -> None:
        @wrap(module.CPU_Accelerator, "__init__")
        def _(original: Function, accelerator: Any) -> None:
            original(accelerator)
            accelerator._communication_backend_name = "gloo"

    return use_gloo


def count_one_cpu(module: ModuleType) -> None:
    """Makes the CPU accelerator count at least one device.

    Old releases count devices with numactl, so ZeRO-3 and the launcher fail where it is missing.
    """

    @wrap(module.CPU_Accelerator, "device_count")
    def _(original: Function, accelerator: object) -> int:
        try:
            return max(1, int(original(accelerator)))
        except FileNotFoundError:
            return 1


def lend_stream(module: ModuleType) -> None:
    """Gives the CPU accelerator a no-op current stream.

    ZeRO-3 waits for the current stream, and in old releases the CPU has none.
    """
    idle = SimpleNamespace(synchronize=lambda: None, wait_stream=lambda other: None)
    replace(module.CPU_Accelerator, current_stream=lambda accelerator, device_index=None: idle)


def sort_cpu_gradients(module: Any) -> None:
    """Buckets CPU gradients by their actual tensor type, for training without ZeRO.

    Old releases look for the type torch.cpu.FloatTensor, which no tensor has.
    """

    @wrap(module, "split_half_float_double_sparse")
    def _(original: Function, tensors: list[Any]) -> Any:
        if module.get_accelerator().device_name() != "cpu":
            return original(tensors)
        kinds = sorted({each.type() for each in tensors})
        return [(kind, [each for each in tensors if each.type() == kind]) for kind in kinds]
