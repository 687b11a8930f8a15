"""Makes a model that is built under `zero.Init` the same as one built outside it."""

from __future__ import annotations

import inspect
from typing import Any

import numpy
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..patching import Function, wrap

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def keep_given_dtypes(module: Any) -> None:
    """Lets a constructor's `dtype=` stand. Parameters still take the context's dtype."""
    context = module.InsertPostInitMethodToModuleSubClasses
    hooks: list[Any] = []

    @wrap(module, "zero_wrapper_for_fp_tensor_constructor")
    def constructor(original: Function, make: Function, *args: Any, **kwargs: Any) -> Function:
        casting = original(make, *args, **kwargs)
        signature = inspect.signature(original)

        def construct(*given: Any, **options: Any) -> Any:
            if options.get("dtype") is None:
                return casting(*given, **options)
            call = signature.bind(make, *args, **kwargs)
            call.arguments["target_fp_dtype"] = options["dtype"]
            return original(*call.args, **call.kwargs)(*given, **options)

        return construct

    @wrap(context, "_add_tensor_creation_wrappers")
    def enter(original: Function, self: Any) -> None:
        def cast(owner: object, name: str, parameter: Any) -> None:
            if parameter.dtype in _FLOATS and not hasattr(parameter, "ds_id"):
                parameter.data = parameter.data.to(self.dtype)

        original(self)
        overrides = getattr(self, "tensor_overrides", None)
        if overrides is None or module.DeepSpeedTensorOverride.dtype in overrides:
            hooks.append(register_module_parameter_registration_hook(cast))

    @wrap(context, "_remove_tensor_creation_wrappers")
    def leave(original: Function, self: Any) -> None:
        original(self)
        while hooks:
            hooks.pop().remove()


def keep_given_values(module: Any) -> None:
    """Makes `torch.Tensor([2, 3])` hold those values, instead of taking them as a shape."""

    @wrap(module, "get_new_tensor_fn_for_dtype")
    def constructor(original: Function, *args: Any, **kwargs: Any) -> Function:
        empty = original(*args, **kwargs)

        def construct(cls: type, *given: Any, **options: Any) -> Any:
            holds_values = len(given) == 1 and isinstance(given[0], (list, tuple, numpy.ndarray))
            if not holds_values or isinstance(given[0], torch.Size):
                return empty(cls, *given, **options)
            return empty(cls, 0, **options).new_tensor(given[0])

        return construct


def restore_inheritance(module: Any) -> None:
    """Leaves a class that inherits its `__init__` without one of its own."""

    @wrap(module.InsertPostInitMethodToModuleSubClasses, "unpatch_init_and_builtins")
    def leave(original: Function, self: Any) -> None:
        classes = module.get_all_subclasses(torch.nn.Module)
        heirs = [each for each in classes if "__init__" not in vars(each)]
        original(self)
        for each in heirs:
            if "__init__" in vars(each):
                del each.__init__
