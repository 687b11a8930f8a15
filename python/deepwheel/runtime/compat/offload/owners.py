"""Gives each swapper a folder of its own, for as long as its files can be used.

The optimizer's files belong to the engine. The parameters' files belong to the model, which exists
before the engine under zero.Init, and may be used after it.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from ...ops.async_io import aio_handle
from ..patching import Function, overridden, wrap
from .folders import SwapFolder
from .parameters import is_on_disk


def _waits_of(swapper: object) -> list[Function]:
    return [each.wait for each in vars(swapper).values() if isinstance(each, aio_handle)]


def _own_parameter_folder(module: Any) -> None:
    @wrap(module.AsyncPartitionedParameterSwapper, "_configure_aio")
    def _(original: Function, swapper: Any, config: Any) -> None:
        offload = config.zero_config.offload_param
        folder = SwapFolder(offload.nvme_path, swapper)
        with overridden(offload, nvme_path=folder.path):
            original(swapper, config)
        folder.waits = _waits_of(swapper)


def _refuse_after_destroy(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "This engine was destroyed, which removed its optimizer's state from the disk. Save or "
        "read the state before destroy(), or make a new engine."
    )


def _own_optimizer_folder(module: Any) -> None:
    kind = module.DeepSpeedZeroOptimizer_Stage3

    @wrap(kind, "_configure_tensor_swapping")
    def _configure(original: Function, zero: Any, offload: Any, aio_config: Any) -> None:
        zero._deepwheel_folder = folder = SwapFolder(offload.nvme_path, zero)
        with overridden(offload, nvme_path=folder.path):
            original(zero, offload, aio_config)
        folder.waits = _waits_of(zero.optimizer_swapper)

    @wrap(kind, "destroy")
    def _destroy(original: Function, zero: Any) -> None:
        if folder := vars(zero).pop("_deepwheel_folder", None):
            folder.remove()
            zero.checkpoint_event_prologue = _refuse_after_destroy
            zero.optimizer_swapper.swap_in_optimizer_state = _refuse_after_destroy
            zero._pre_step = _refuse_after_destroy
        original(zero)


def own_folders(module: Any) -> None:
    """Replaces stock's folders, which have the same names in every job and are never removed."""
    if hasattr(module, "DeepSpeedZeroOptimizer_Stage3"):
        _own_optimizer_folder(module)
    else:
        _own_parameter_folder(module)


def _with_swap_files(engine: Any) -> list[Any]:
    model = vars(engine).get("module") or vars(engine).get("_modules", {}).get("module")
    params = () if model is None else model.parameters()
    return [each for each in params if getattr(each, "nvme_swapper", None)]


def _hold_weakly(model: Any) -> None:
    """Makes DeepSpeed's global variables refer to the model without keeping it alive."""
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK as stack
    from deepspeed.utils import debug

    def forget(dead: object) -> None:
        stack[:] = [each for each in stack if each is not dead]

    stack[:] = [weakref.proxy(each, forget) if each is model else each for each in stack]
    for name in ("module_names", "param_names"):
        if isinstance(names := getattr(debug, name), dict):
            setattr(debug, name, WeakIdKeyDictionary(names))


def let_go(module: Any) -> None:
    """Lets a model with swap files be collected, and removes the files that it no longer needs."""

    @wrap(module.DeepSpeedEngine, "__init__")
    def _start(original: Function, engine: Any, *args: Any, **kwargs: Any) -> None:
        original(engine, *args, **kwargs)
        if getattr(engine.optimizer, "swap_optimizer", False) or _with_swap_files(engine):
            _hold_weakly(engine.module)

    @wrap(module.DeepSpeedEngine, "destroy")
    def _destroy(original: Function, engine: Any) -> None:
        original(engine)
        # ZeRO has moved these to memory, up to max_in_cpu, and left their files.
        for param in (each for each in _with_swap_files(engine) if not is_on_disk(each)):
            if path := param.nvme_swapper.id_to_path.pop(param.ds_id, None):
                with suppress(OSError):
                    Path(path).unlink()
