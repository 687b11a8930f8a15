"""Applies the fixes to DeepSpeed's modules as they are imported."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .fixes import FIXES, Fix

# The first line of deepspeed/__init__.py in our wheels.
HOOK_LINE = b"import _deepwheel.compat.boot  # added by deepwheel\n"
# `deepspeed.__git_branch__` in our wheel of a release that we do not list.
UNTRIED_BRANCH = "deepwheel-untried"

_CHECKOUT_FOLDERS = {"op_builder": "deepspeed.ops", "accelerator": "deepspeed"}


def installed() -> Hook | None:
    """Returns the installed hook, if any.

    It is found by attribute, not by class, since a process can hold two copies of this package.
    """
    hooks: list[Any] = [each for each in sys.meta_path if hasattr(each, "is_deepwheel_hook")]
    return hooks[0] if hooks else None


def install(*, may_compile: bool) -> None:
    if installed() is None:
        sys.meta_path.insert(0, Hook(may_compile))


def deepspeed_is_ours() -> bool:
    """Whether `import deepspeed` would find one of our wheels."""
    spec = importlib.util.find_spec("deepspeed")
    if spec is None or spec.origin is None:
        return False
    with Path(spec.origin).open("rb") as file:
        return file.readline() == HOOK_LINE


def activate() -> None:
    """Gives a stock DeepSpeed our ops. Call it before anything imports deepspeed.

    Does nothing when called again, or when DeepSpeed comes from a deepwheel wheel.
    """
    if installed() or deepspeed_is_ours():
        return
    if "deepspeed" in sys.modules:
        raise RuntimeError(
            "deepspeed is already imported. Call deepwheel.activate() first: before "
            "`import deepspeed`, and before transformers or accelerate, which import it."
        )
    install(may_compile=True)


def may_compile() -> bool:
    """Whether ops that we lack may be compiled. Only a stock DeepSpeed has their sources."""
    hook = installed()
    return hook is not None and hook.may_compile


def _wanted_fixes() -> list[Fix]:
    skipped = set(re.findall(r"[^\s,;]+", os.environ.get("DEEPWHEEL_SKIP_FIXES", "").lower()))
    if unknown := skipped - {fix.name for fix in FIXES}:
        raise ValueError(
            f"DEEPWHEEL_SKIP_FIXES names {', '.join(sorted(unknown))}, but the fixes are "
            f"{', '.join(fix.name for fix in FIXES)}"
        )
    return [fix for fix in FIXES if fix.name not in skipped]


@functools.cache
def _release() -> str:
    """Returns DeepSpeed's version.

    It is read from the version file, since DeepSpeed sets __version__ only after most of its
    imports.
    """
    folder = Path(sys.modules["deepspeed"].__path__[0])
    generated = folder / "git_version_info_installed.py"
    text = generated.read_text(encoding="utf-8") if generated.exists() else ""
    if not (match := re.search(r"^version\s*=\s*['\"]([\d.]*\d)", text, re.MULTILINE)):
        raise ImportError(f"The DeepSpeed in {folder} records no version. Install it with pip.")
    return match[1]


def is_release(specifier: str) -> bool:
    """Whether the DeepSpeed that is being imported matches a version specifier."""
    from packaging.specifiers import SpecifierSet

    return _release() in SpecifierSet(specifier)


def _apply(fix: Fix, module: ModuleType) -> Any:
    file, function = fix.function.rsplit(".", 1)
    repair = getattr(importlib.import_module(f".{file}", __package__), function)
    try:
        return repair(module)
    except (AttributeError, LookupError) as error:
        # Not ImportError, which DeepSpeed catches in many places.
        raise RuntimeError(
            f"deepwheel's fix {fix.name!r} does not fit {module.__name__} of DeepSpeed "
            f"{_release()}: {error}. `deepwheel install` gives you a release that it fits."
        ) from error


class _FixingLoader:
    """Wraps a module's loader, to apply fixes before and after the module runs."""

    def __init__(self, loader: Any, fixes: Sequence[Fix]) -> None:
        self._loader, self._fixes = loader, fixes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        fixes = [fix for fix in self._fixes if not fix.releases or is_release(fix.releases)]
        with ExitStack() as afterwards:
            for fix in fixes:
                if fix.before_import and (undo := _apply(fix, module)):
                    afterwards.callback(undo)
            if not any(fix.replaces_module for fix in fixes):
                self._loader.exec_module(module)
        for fix in fixes:
            if not fix.before_import:
                _apply(fix, module)


def _name_in_package(name: str, path: Sequence[str] | None) -> str:
    """Returns the name that the table of fixes uses for a module.

    In a source checkout, DeepSpeed imports `op_builder` and `accelerator` from beside its package.
    """
    home = _CHECKOUT_FOLDERS.get(name.partition(".")[0])
    if home and path and "deepspeed" in sys.modules:
        checkout = Path(sys.modules["deepspeed"].__path__[0]).parent
        if Path(next(iter(path))).parent == checkout:
            return f"{home}.{name}"
    return name


class Hook:
    """A sys.meta_path finder that wraps the loader of each module that has fixes."""

    is_deepwheel_hook = True

    def __init__(self, may_compile: bool) -> None:
        self.may_compile = may_compile
        self._fixes: dict[str, list[Fix]] = {}
        for fix in _wanted_fixes():
            for module in fix.modules:
                self._fixes.setdefault(module, []).append(fix)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (fixes := self._fixes.get(_name_in_package(name, path))):
            return None
        for finder in sys.meta_path:
            find = getattr(finder, "find_spec", None)
            spec: ModuleSpec | None = (
                find(name, path, target) if find and finder is not self else None
            )
            if spec is not None:
                spec.loader = _FixingLoader(spec.loader, fixes)  # type: ignore[assignment]
                return spec
        return None
