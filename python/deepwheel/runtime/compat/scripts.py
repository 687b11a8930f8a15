"""Reaches a module of DeepSpeed's that runs as the program, which the import hook never sees."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .patching import Function, own_builtins

_changes: dict[str, list[Callable[[Any], None]]] = {}


def _is_about_to_run(name: str) -> bool:
    """Whether `python -m` is importing the packages of this module, to run it next."""
    if sys.argv[:1] != ["-m"]:
        return False
    import psutil

    return any(each.endswith(name) for each in psutil.Process().cmdline())


def _importer_that_sets(script: Any, values: dict[str, object], otherwise: Function) -> Function:
    def import_(wanted: str, *args: Any, **kwargs: Any) -> object:
        imported = otherwise(wanted, *args, **kwargs)
        if wanted.startswith("deepspeed"):
            vars(script).update(values)
        return imported

    return import_


def substitute_in_script(modules: Iterable[str], **values: object) -> None:
    """Replaces global names of the program, if that is one of `modules` or a copy of one.

    Such a script imports those names first, and DeepSpeed after them.
    """
    script: Any = sys.modules.get("__mp_main__") or sys.modules["__main__"]
    for module in modules:
        if Path(getattr(script, "__file__", None) or "").stem == module.rpartition(".")[2]:
            vars(script).update(values)
        elif _is_about_to_run(module):
            names = own_builtins(script)
            names["__import__"] = _importer_that_sets(script, values, names["__import__"])


def change_script(module: str, sign: str, change: Callable[[Any], None]) -> None:
    """Calls `change` with the program, if that is `module` or a copy, once its functions exist.

    Such a script imports argparse, then DeepSpeed, and makes its parser last. `sign` is one of its
    names, which tells it from a user's program that has the same file name.
    """
    _changes.setdefault(module, []).append(change)

    def parser(*args: Any, **kwargs: Any) -> argparse.ArgumentParser:
        script: Any = sys.modules["__main__"]
        script.argparse = argparse
        for each in _changes.pop(module, ()) if hasattr(script, sign) else ():
            each(script)
        return argparse.ArgumentParser(*args, **kwargs)

    stand_in = SimpleNamespace(**{**vars(argparse), "ArgumentParser": parser})
    substitute_in_script([module], argparse=stand_in)
