"""Takes idle work out of the hooks that ZeRO-3 runs four times for each module of a model."""

from __future__ import annotations

import inspect
from itertools import chain
from typing import Any

from ..patching import Function, replace, wrap


def _print_only_if_asked(module: Any) -> None:
    @wrap(module, "print_rank_0")
    def _(original: Function, message: str, debug: bool = False, force: bool = False) -> None:
        if debug or force:  # Stock first asks for the rank.
            original(message, debug, force)


def _list_own_parameters(module: Any) -> None:
    stock = module.iter_params

    def iter_params(layer: Any, recurse: bool = False) -> Any:
        if recurse:
            return stock(layer, recurse)
        own = dict.fromkeys(each for each in layer._parameters.values() if each is not None)
        return chain(own, (each for _, each in layer.ds_external_parameters()))

    replace(module, iter_params=iter_params)


def _keep_signatures(module: Any) -> None:
    @wrap(module.DeepSpeedZeRoOffload, "setup_zero_stage3_hooks")
    def _(original: Function, offload: Any) -> None:
        original(offload)
        for layer in offload.module.modules():
            for function in filter(None, map(vars(layer).get, ("pre_bwd_fn", "post_bwd_fn"))):
                # torch would work it out again at every call.
                function.forward.__signature__ = inspect.signature(function.forward)


def lighten(module: Any) -> None:
    """Leaves the hooks' effects as they are."""
    if module.__name__.endswith(".parameter_offload"):
        _keep_signatures(module)
    elif module.__name__.endswith(".partition_parameters"):
        _print_only_if_asked(module)
    else:
        _list_own_parameters(module)
