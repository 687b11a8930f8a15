"""Lets a DeepSpeed release run on a Python, torch or numpy that lacks what it uses."""

from __future__ import annotations
import __future__

import functools
import importlib
import logging
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..patching import replace, require_mention

Undo = Callable[[], None]

# The modules that need torch.library.custom_op, and what the rest of DeepSpeed imports from each.
_COMPILER_MODULES = {
    "init_sp": ["init_autosp"],
    "init_tp": ["init_autotp"],
    "custom_ops.all_to_all": ["all_to_all"],
    "custom_ops.tp_collectives": [
        f"{to}_tp_region" for to in ("copy_to", "gather_from", "reduce_from")
    ],
}


def _lend(borrower: ModuleType, owner: ModuleType, **values: object) -> Undo:
    """Adds the attributes that `owner` lacks, and returns a function that removes them.

    They last only while `borrower` is being imported, since other libraries test for these names.
    """
    for name in values:
        require_mention(borrower, name)
    lent = {name: value for name, value in values.items() if not hasattr(owner, name)}
    vars(owner).update(lent)

    def take_back() -> None:
        for name in lent:
            delattr(owner, name)

    return take_back


def lend_jit_script(module: ModuleType) -> Undo:
    """Supplies a no-op torch.jit.script during the import.

    torch 2.16 has none, and DeepSpeed decorates plain functions with it.
    """
    return _lend(module, torch.jit, script=lambda function: function)


def lend_elastic_names(module: ModuleType) -> Undo:
    """Supplies a logger and a helper that the elastic agent imports, and torch 2.4 dropped."""
    from torch.distributed.elastic.agent.server import api

    listen = functools.partial(socket.create_server, ("localhost", 0))
    return _lend(module, api, log=logging.getLogger(api.__name__), _get_socket_with_port=listen)


def lend_bufsize(module: ModuleType) -> Undo:
    """Supplies numpy.BUFSIZE, which the autotuner imports and numpy 2 dropped."""
    import numpy

    return _lend(module, numpy, BUFSIZE=8192)


def lend_dynamo_decorator(module: Any) -> None:
    """Gives ZenFlow a no-op _disable_dynamo_if_unsupported as a fallback.

    On a torch that lacks this decorator, ZenFlow turns itself off but still uses it.
    """
    require_mention(module, "_disable_dynamo_if_unsupported")
    module._disable_dynamo_if_unsupported = lambda **options: lambda function: function


def _needs_newer_torch(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        f"Compiling with AutoSP needs torch 2.9, and with AutoTP 2.6, but {torch.__version__} is "
        "installed. Upgrade torch, or take these passes out of the config's compile section."
    )


def leave_out_custom_ops(module: ModuleType) -> None:
    """Stands in for the modules of AutoSP and AutoTP on a torch before 2.4, which lacks custom_op.

    Neither can run there, but DeepSpeed imports them with the engine.
    """
    require_mention(module, "custom_ops")
    if hasattr(torch.library, "custom_op"):
        return
    for name, functions in _COMPILER_MODULES.items():
        stand_in = ModuleType(f"deepspeed.compile.{name}")
        vars(stand_in).update(dict.fromkeys(functions, _needs_newer_torch))
        sys.modules[stand_in.__name__] = stand_in


def ask_autocast_by_device(module: ModuleType) -> None:
    """Gets the autocast dtype with the functions that torch had before 2.4, where it needs them.

    ZeRO-3's linear layer has a fallback for those versions, but never reaches it.
    """

    def dtype_for(device_type: str) -> Any:
        name = "gpu" if device_type == "cuda" else device_type
        return getattr(torch, f"get_autocast_{name}_dtype", lambda: None)()

    if not hasattr(torch, "get_autocast_dtype"):
        replace(module, _get_autocast_dtype=dtype_for)


def give_zeros_helpers(module: ModuleType) -> None:
    """Adds two helpers that ZeRO calls, and that torch gained only in 2.3.

    They stay after the import, since ZeRO calls them later.
    """

    def node_of(tensor: torch.Tensor) -> object:
        with torch.enable_grad():  # Some releases ask during the backward pass.
            view: Any = tensor.view_as(tensor)
        return view.grad_fn.next_functions[0][0]

    require_mention(module, "_get_grad_fn_or_grad_acc")
    vars(torch.autograd.graph).setdefault("_get_grad_fn_or_grad_acc", node_of)
    give_is_compiling(module)


def give_is_compiling(module: ModuleType) -> None:
    """Adds compiler.is_compiling to a torch before 2.3. It stays, as DeepSpeed calls it later."""
    if not hasattr(torch.compiler, "is_compiling"):
        vars(torch.compiler)["is_compiling"] = importlib.import_module("torch._dynamo").is_compiling


def lend_amp_decorators(module: ModuleType) -> Undo:
    """Supplies torch.amp's custom_fwd and custom_bwd, which were CUDA's alone before torch 2.4."""
    cuda: Any = torch.cuda.amp
    return _lend(
        module,
        torch.amp,
        custom_fwd=lambda function, device_type: cuda.custom_fwd(function),
        custom_bwd=lambda function, device_type: cuda.custom_bwd(function),
    )


def postpone_annotations(module: Any) -> None:
    """Compiles the module with its annotations left as text. Python 3.9 fails on `int | None`."""
    loader = module.__loader__.get_code.__self__  # the one that the hook's loader wraps
    source, flag = loader.get_source(module.__name__), __future__.annotations.compiler_flag
    loader.get_code = lambda name: compile(source, module.__file__, "exec", flag, dont_inherit=True)
