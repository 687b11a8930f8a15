"""Lists the classes and functions that a checkpoint may name. None of them runs a file's code."""

from __future__ import annotations

import dataclasses
import enum
import importlib
import pathlib
import sys
from typing import Any

import numpy
import torch

_BY_MODULE = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str "
    "tuple",
    "_codecs": "encode",  # how a pickle holds bytes
    "argparse": "Namespace",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "torch": "device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter_with_state _rebuild_qtensor _rebuild_tensor_v3",
    "torch.torch_version": "TorchVersion",
    "deepspeed.runtime.fp16.loss_scaler": "DynamicLossScaler LossScaler",
    "deepspeed.linear.config": "LoRAConfig QuantizationConfig",
    "deepspeed.linear.quantization": "QuantizedParameter",
    "deepspeed.ops.fp_quantizer.quantize": "FP_Quantize",
    **dict.fromkeys(("pathlib", "pathlib._local"), "PurePosixPath PureWindowsPath"),
}
# Lightning keeps hyperparameters in a subclass of dict.
_DICTS = (
    *(f"{top}.utilities.data" for top in ("lightning.fabric", "lightning_fabric")),
    *(f"{top}.utilities.parsing" for top in ("lightning.pytorch", "pytorch_lightning")),
)
_NUMPY = ("numpy.core.multiarray", "numpy._core.multiarray")
_OBJECT_FLAGS = 0x27  # counted references, pickled as a list, pointers, getitem
_ARRAY = object()  # numpy.ndarray itself would make an array of pointers out of any bytes.


class NotAllowedError(Exception):
    """A pickle asked for more than data. The argument says for what."""


def check_dtype(dtype: numpy.dtype[Any]) -> None:
    """Refuses a dtype whose values could be pointers, unless the user has allowed any."""
    is_plain = dtype.kind in "biufcSUmM" and not (dtype.flags & _OBJECT_FLAGS or dtype.names)
    if (dtype.subdtype or not is_plain) and "numpy.dtype" not in _users_choices():
        raise NotAllowedError("numpy.dtype")


def _plain_dtype(description: Any, *_: object) -> Any:
    check_dtype(dtype := numpy.dtype(description, False, True))  # a copy, for the pickle to change
    return dtype


def _numpy_scalar(dtype: Any, data: bytes) -> Any:
    return numpy.frombuffer(data, dtype)[0] if data else dtype.type()


def _member(owner: Any, name: str) -> Any:
    """Stands in for getattr, by which some Pythons pickle an enum's member or a nested class."""
    if isinstance(owner, enum.EnumMeta):
        return owner[name]
    if isinstance(owner, type):
        found = find(owner.__module__, f"{owner.__qualname__}.{name}")
        if found is not None:
            return found
    raise NotAllowedError("builtins.getattr")


_STAND_INS = {
    ("builtins", "getattr"): _member,
    ("numpy", "dtype"): _plain_dtype,
    ("numpy", "ndarray"): _ARRAY,
    **{(each, "_reconstruct"): lambda *_: numpy.empty(0, "b") for each in _NUMPY},
    **{(each, "scalar"): _numpy_scalar for each in _NUMPY},
}


def _users_choices() -> dict[str, Any]:
    """Returns what torch.serialization.add_safe_globals() has allowed, by name."""
    given: list[Any] = getattr(torch.serialization, "get_safe_globals", list)()
    pairs = (
        each if isinstance(each, tuple) else (each, f"{each.__module__}.{each.__qualname__}")
        for each in given
    )
    return {name: value for value, name in pairs}


def _deepspeeds_record(module: str, name: str) -> Any:
    """Returns an enum or a dataclass of DeepSpeed's. Each release saves some of its own."""
    value = vars(sys.modules[module]).get(name) if module in sys.modules else None
    is_own = isinstance(value, type) and value.__module__ == module
    if is_own and (isinstance(value, enum.EnumMeta) or dataclasses.is_dataclass(value)):
        return None if hasattr(value, "__del__") else value
    return None


def _path_class(name: str) -> Any:
    """A path that another system saved has no concrete class here."""
    return getattr(pathlib, name if name == type(pathlib.Path()).__name__ else f"Pure{name}")


def find(module: str, name: str) -> Any:
    """Returns what a pickle means by a name, or None if that is not allowed."""
    from torch._weights_only_unpickler import _get_allowed_globals

    for known in (_users_choices(), _get_allowed_globals()):
        if (value := known.get(f"{module}.{name}")) is not None:
            return value
    if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
        return _path_class(name)
    if name in _BY_MODULE.get(module, "").split() or (module in _DICTS and name == "AttributeDict"):
        return getattr(importlib.import_module(module.removesuffix("._local")), name)
    if module.startswith("deepspeed."):
        return _deepspeeds_record(module, name)
    if module == "torch" and isinstance(
        value := vars(torch).get(name), (torch.dtype, torch.qscheme)
    ):
        return value
    return _STAND_INS.get((module, name))
