"""Accepts valid optimizers, parameters and paths that the engine trips over."""

from __future__ import annotations

import glob
from typing import Any

from ..patching import Function, overridden, wrap


def accept_cpu_lion(module: Any) -> None:
    """Accepts the user's own `DeepSpeedCPULion` under offload, as it does the config's."""

    @wrap(module.DeepSpeedEngine, "_configure_optimizer")
    def configure(original: Function, engine: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        from deepspeed.ops.lion import DeepSpeedCPULion

        made, is_forced = [given], engine.zero_force_ds_cpu_optimizer()

        def make(parameters: Any) -> Any:
            made[0] = given(parameters)
            return made[0]

        def refuses() -> bool:
            return is_forced and not isinstance(made[0], DeepSpeedCPULion)

        is_factory = callable(given) and not hasattr(given, "param_groups")
        with overridden(engine, zero_force_ds_cpu_optimizer=refuses):
            return original(engine, make if is_factory else given, *args, **kwargs)


def find_files_literally(module: Any) -> None:
    """Keeps a checkpoint's folder and tag from being read as a pattern."""
    if module.__name__.endswith(".pipe.module"):

        @wrap(module.PipelineModule, "ckpt_layer_path_list")
        def layers(original: Function, model: Any, ckpt_dir: Any, local_layer_idx: int) -> Any:
            return original(model, glob.escape(str(ckpt_dir)), local_layer_idx)

        return

    @wrap(module.DeepSpeedEngine, "_get_all_ckpt_names")
    def models(original: Function, engine: Any, checkpoints_path: Any, tag: Any) -> Any:
        return original(engine, glob.escape(str(checkpoints_path)), glob.escape(str(tag)))
