"""Reaches a module of DeepSpeed's that runs as the program, which the import hook never sees."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .patching import importer_with, own_builtins


def _is_about_to_run(name: str) -> bool:
    """Whether `python -m` is importing the packages of this module, to run it next."""
    if sys.argv[:1] != ["-m"]:
        return False
    import psutil

    return any(each.endswith(name) for each in psutil.Process().cmdline())


def substitute_in_script(modules: Iterable[str], name: str, substitute: object) -> None:
    """Replaces the module `name` in the program, if that is one of `modules` or a copy of one.

    Such a script imports `name` first, and DeepSpeed after it.
    """
    script: Any = sys.modules.get("__mp_main__") or sys.modules["__main__"]
    for module in modules:
        if Path(getattr(script, "__file__", None) or "").stem == module.rpartition(".")[2]:
            setattr(script, name, substitute)
        elif _is_about_to_run(module):
            names = own_builtins(script)
            names["__import__"] = importer_with(name, substitute, names["__import__"])
