"""Runs transformers' from_pretrained() and from_config() under Init."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from unittest import mock

import transformers
from deepspeed.runtime.zero import partition_parameters
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import modeling_utils
from transformers.integrations import deepspeed as integration

from ...native import memory
from ..patching import Function, swapped
from . import unmerged
from .conversion import Conversion
from .weights import is_packed

_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


@contextmanager
def _outside_zero_init() -> Iterator[None]:
    partition_parameters.shutdown_init_context()
    try:
        yield
    finally:
        partition_parameters.restore_init_context()


@contextmanager
def _streaming(conversion: Conversion) -> Iterator[None]:
    """Makes transformers read one weight at a time, and hand each to the conversion.

    zero.Init is left out: it would hold every weight as floats. The engine partitions the result.
    """
    base = transformers.PreTrainedModel
    post_init = base.post_init

    def expecting(model: Any) -> None:
        post_init(model)
        conversion.expect(model)

    with (
        swapped(base, "post_init", expecting),
        register_module_parameter_registration_hook(conversion.shrink),
        swapped(modeling_utils, "safe_open", unmerged.open_tensors),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        swapped(integration, "_hf_deepspeed_config_weak_ref", None),
    ):
        yield


def _unmerged_file(source: Any, options: dict[str, Any]) -> str | None:
    if source is None or os.path.isfile(source):  # noqa: PTH113, since it may be a hub's name
        return None
    return transformers.utils.cached_file(  # type: ignore[no-any-return]
        source,
        unmerged.file_name(options.get("variant")),
        **{name: options[name] for name in _HUB_OPTIONS if name in options},
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def _refuse_raw_state(source: Any, report: dict[str, Any]) -> None:
    if any(".lora_weight_" in key for key in report["unexpected_keys"]):
        raise ValueError(
            f"{source} holds a LoRA model's state dict, whose adapters from_pretrained() would "
            "drop. Build the original model under Init, pass the tensors in that folder to its "
            "load_state_dict(strict=False), and call save_pretrained()."
        )


def from_pretrained(
    lora: Any,
    quantization: Any,
    load: Function,
    kind: type,
    pretrained_model_name_or_path: Any,
    *args: Any,
    output_loading_info: bool = False,
    **options: Any,
) -> Any:
    source = pretrained_model_name_or_path
    with _outside_zero_init(), ExitStack() as files:
        path = _unmerged_file(source, options)
        reader = files.enter_context(closing(unmerged.Reader(path))) if path else None
        conversion = Conversion(lora, quantization, reader)
        with _streaming(conversion):
            model, report = load(kind, source, *args, output_loading_info=True, **options)
        _refuse_raw_state(source, report)
        resized = (each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
        conversion.finish(model, new={*report["missing_keys"], *resized})
    if quantization is not None and not unmerged.reads_without_mapping():
        for each in (*model.parameters(), *model.buffers()):
            if each.is_cpu and not is_packed(each):
                each.data = each.data.clone()  # It would keep the whole file mapped.
    memory.give_back()
    return (model, report) if output_loading_info else model


def from_config(lora: Any, quantization: Any, build: Function, *args: Any, **kwargs: Any) -> Any:
    model, head = build(*args, **kwargs), []
    if model.get_output_embeddings() is None:  # a classifier, or the like
        body = set(model.base_model.parameters())
        head = [name for name, each in model.named_parameters() if each not in body]
    with _outside_zero_init():
        Conversion(lora, quantization, None).finish(model, new=head)
    return model
