"""Reaches a module of DeepSpeed's that runs as the program, which the import hook never sees."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .patching import Function, own_builtins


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
