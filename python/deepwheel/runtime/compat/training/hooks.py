"""Keeps the gradient hooks that a user has put on the parameters."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..patching import Function, wrap


def broadcast_values(module: Any) -> None:
    """Broadcasts a tensor's values alone. torch drops the hooks of a parameter that it is given."""

    @wrap(module.TorchBackend, "broadcast")
    def _(original: Function, backend: object, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(backend, tensor.data, *args, **kwargs)
