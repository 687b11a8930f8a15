"""Starts torch.distributed on our backend."""

from __future__ import annotations

import os
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .group import Group

BACKEND = "deepwheel"


class _OwnStore(dist.Store):
    """An in-memory Store for a single rank.

    torch's HashStore is missing on Windows, and its other stores need a file or a port.
    """

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, value: int) -> int:
        self.set(key, str(total := int(self._values.get(key, 0)) + value))
        return total


_stores: list[_OwnStore] = []  # Keeps the Python objects alive: torch holds only the C++ ones.


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Group:
    try:
        return Group(store, rank, size, timeout)
    except RuntimeError as error:
        if "unsupported gloo device" not in str(error):
            raise
        raise RuntimeError(
            f"torch {torch.__version__} cannot start gloo on Windows, and several ranks need it. "
            "Install torch 2.7.1, or 2.10 or later, or run one rank."
        ) from error


def _register() -> None:
    dist.Backend.register_backend(BACKEND, _create, devices=["cpu", "cuda"])


def start(rank: int, size: int, init_method: str | None, timeout: timedelta) -> None:
    """Initializes the default process group on our backend. A single rank needs no rendezvous."""
    _register()
    meeting: dict[str, Any] = {"init_method": init_method}
    if size == 1:
        _stores.append(_OwnStore())
        rank, meeting = max(rank, 0), {"store": _stores[-1]}
    elif sys.platform == "win32":
        os.environ.setdefault("USE_LIBUV", "0")  # torch defaults to libuv, but lacks it here.
    dist.init_process_group(BACKEND, rank=rank, world_size=size, timeout=timeout, **meeting)


def take_over(timeout: timedelta) -> None:
    """Replaces the running default process group with one on our backend."""
    _register()
    dist.group.WORLD = dist.new_group(backend=BACKEND, timeout=timeout)  # type: ignore[assignment]
