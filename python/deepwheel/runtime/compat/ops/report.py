"""Makes DeepSpeed's lists of ops, and ds_report, show the ops that we supply."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

from ... import __version__, ops
from .. import hook
from ..patching import Function, wrap


def list_ops(module: ModuleType) -> None:
    """Adds our ops to ALL_OPS.

    On the CPU accelerator, ALL_OPS and so __compatible_ops__ leave some of them out.
    """
    for op, class_name in ops.SUPPLIED.items():
        if op not in module.ALL_OPS:
            builder = module.get_accelerator().create_op_builder(class_name)
            if builder is not None and builder.name == op:
                module.ALL_OPS[op] = builder


def mark_installed(module: Any) -> None:
    """Marks our ops as installed, and makes torch_info describe the running torch.

    Stock's installed_ops and torch_info describe the build machine, but our ops work with any
    torch.
    """
    import torch
    from deepspeed.accelerator import get_accelerator
    from deepspeed.ops import op_builder

    accelerator = get_accelerator()._name
    if accelerator not in ("cpu", "cuda"):
        return
    if getattr(module, "accelerator_name", accelerator) != accelerator:
        module.installed_ops = dict.fromkeys(module.installed_ops, False)
    if not any(module.installed_ops.values()):
        module.torch_info.update(
            version=".".join(torch.__version__.split(".")[:2]),
            cuda_version=torch.version.cuda or "0.0",
            hip_version=torch.version.hip or "0.0",
        )
    known = (op for op, builder in ops.SUPPLIED.items() if hasattr(op_builder, builder))
    module.installed_ops.update(dict.fromkeys(known, True))
    module.accelerator_name = accelerator


def mark_compatible(module: Any) -> None:
    """Recomputes compatible_ops at import. Stock has what setup.py found on the build machine."""
    from deepspeed.ops.op_builder.all_ops import ALL_OPS

    module.compatible_ops = {name: each.is_compatible() for name, each in ALL_OPS.items()}
    module.compatible_ops["deepspeed_not_implemented"] = False


def skip_statvfs(module: ModuleType) -> None:
    """Makes ds_report show the size of /dev/shm as unknown on Windows, which lacks os.statvfs."""

    @wrap(module, "get_shm_size")
    def _(original: Function) -> Any:
        return original() if hasattr(os, "statvfs") else ("UNKNOWN", None)


def drop_compiler_checks(module: ModuleType) -> None:
    """Replaces ds_report's compiler checks with a table of ops, in our wheels only.

    Stock promises to compile what is missing, and shows FAIL without ninja and nvcc.
    """
    if hook.may_compile():
        return

    @wrap(module, "nvcc_version")
    def _nvcc_version(original: Function) -> str:
        return "not needed"

    @wrap(module, "op_report")
    def _op_report(original: Function, verbose: bool = True) -> None:
        rule = "-" * 50
        print(rule, f"Ops from deepwheel {__version__}. Nothing is compiled.", sep="\n")
        print("ds_doctor runs each one and checks its result.", rule, sep="\n")
        print(f"{'op name ':.<24} installed .. compatible", rule, sep="\n")
        for name, builder in sorted(module.ALL_OPS.items()):
            installed = "[YES] " if module.installed_ops.get(name) else "[NO] "
            compatible = "[OKAY]" if builder.is_compatible() else "[NO]"
            print(f"{name + ' ':.<24} {installed:.<12} {compatible}")
        print(rule)
