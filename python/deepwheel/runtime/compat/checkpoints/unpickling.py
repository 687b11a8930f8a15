"""Loads the files of torch.save with no more than the allowed classes, on every torch.

torch's weights_only mode cannot do that job. Before 2.4 it takes no further classes, and before 2.6
it has holes. It also refuses a defaultdict, and in new versions the format that is not a zip file.
"""

from __future__ import annotations

import _compat_pickle
import os
import pickle
import pickletools
import tarfile
import types
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy
import torch

from . import allowed, checksums
from .storages import StorageReader

_TRUST = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip(" \"'").lower() in ("1", "y", "yes", "true")


def _todays_name(module: str, name: str) -> tuple[str, str]:
    """torch.save's protocol uses the names of Python 2."""
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module)
    return _compat_pickle.NAME_MAPPING.get((module, name), (renamed, name))


def _refusal(path: object, names: Collection[str]) -> pickle.UnpicklingError:
    listed = ", ".join(sorted(set(names)))
    line = f'os.environ["{_TRUST}"] = "1"'
    is_addable = all(name.replace(".", "_").isidentifier() and "." in name for name in names)
    if is_addable and hasattr(torch.serialization, "add_safe_globals"):
        line = f"torch.serialization.add_safe_globals([{listed}])"
    return pickle.UnpicklingError(
        f"{path} was not loaded: it holds {listed}, and loading that could run any code. If you "
        f"trust the file, run this line first:\n    {line}"
    )


class Unpickler(pickle._Unpickler):
    """Python's own unpickler, in the form whose instructions can be replaced."""

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012

    def find_class(self, module: str, name: str) -> Any:
        module, name = _todays_name(module, name)
        if (found := allowed.find(module, name)) is None:
            raise allowed.NotAllowedError(f"{module}.{name}")
        return found

    def _build(self: Any) -> None:
        """Sets an object's state. Setting that of a class would change it for the whole program."""
        target = self.stack[-2]
        if isinstance(target, _SHARED):
            raise allowed.NotAllowedError("a change to a class")
        pickle._Unpickler.dispatch[pickle.BUILD[0]](self)
        if isinstance(target, numpy.dtype):
            allowed.check_dtype(target)

    dispatch[pickle.BUILD[0]] = _build


def _pickle_module(reader: StorageReader | None) -> Any:
    """Returns what torch.load takes in the place of `pickle`."""

    class WithReader(Unpickler):
        def load(self: Any) -> Any:
            if reader:
                self.persistent_load = reader.around(self.persistent_load)
            return super().load()

    return types.SimpleNamespace(
        __name__="pickle",
        Unpickler=WithReader,
        load=lambda file, **options: Unpickler(file, **options).load(),
    )


def check_names(path: Path) -> None:
    """Raises if a file names anything that load() would refuse. It reads no tensor."""
    if _is_set(_TRUST) or not checksums.is_zip(path):
        return
    with path.open("rb") as file:
        archive: Any = torch._C.PyTorchFileReader(file)
        parts = archive.get_all_records()
        if "constants.pkl" in parts:  # Older versions of torch would run it.
            raise _refusal(path, ["a TorchScript program"])
        if "data.pkl" not in parts:
            raise checksums.damaged(path, "it has no data.pkl")
        steps = pickletools.genops(archive.get_record("data.pkl"))
    named = {_todays_name(*str(what).split(" ", 1)) for step, what, _ in steps if step.code == "c"}
    if refused := [".".join(each) for each in named if allowed.find(*each) is None]:
        raise _refusal(path, refused)


def load(path: Path, map_location: Any = None, **options: Any) -> Any:
    """Does what torch.load does, once check_names() has passed the file."""
    if _is_set(_TRUST):
        return torch.load(str(path), map_location, weights_only=False, **options)
    if _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD"):  # torch then takes no unpickler but its own.
        return torch.load(str(path), map_location, weights_only=True, **options)
    is_zip = checksums.is_zip(path)
    if not is_zip and tarfile.is_tarfile(path):  # torch would unpack it.
        raise _refusal(path, ["a tar archive"])
    reads_values = is_zip and not options.get("mmap") and str(map_location) != "meta"
    try:
        with (
            ThreadPoolExecutor(checksums.READERS) as pool,
            torch.sparse.check_sparse_tensor_invariants(),  # type: ignore[no-untyped-call]
        ):
            pickles = _pickle_module(
                StorageReader(path, map_location, pool) if reads_values else None
            )
            return torch.load(str(path), map_location, pickles, weights_only=False, **options)
    except allowed.NotAllowedError as error:
        raise _refusal(path, error.args) from None
