"""Patches a client's module, whether it is imported before DeepSpeed or after."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


class _PatchingLoader:
    """Wraps a module's loader, to patch the module once it has run."""

    def __init__(self, loader: Any, patch: Patch) -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)


class _Watcher:
    """A sys.meta_path finder that wraps the loader of one module."""

    def __init__(self, name: str, patch: Patch) -> None:
        self._name, self._patch, self._is_searching = name, patch, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = _PatchingLoader(spec.loader, self._patch)  # type: ignore[assignment]
        return spec


def when_imported(name: str, patch: Patch) -> None:
    """Calls `patch` with the module now if it is imported, or else when it is. Never imports it."""
    if module := sys.modules.get(name):
        patch(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))
