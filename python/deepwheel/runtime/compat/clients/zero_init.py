"""Lets from_pretrained() use zero.Init on several ranks."""

from __future__ import annotations

from typing import Any

from ..patching import Function, wrap


def join_before_reading(module: Any) -> None:
    """Makes zero.Init start DeepSpeed's communication before it reads the config.

    Stock does it just after, and so checks train_batch_size against a world of one rank.
    """

    @wrap(module.Init, "__init__")
    def _(original: Function, *args: Any, **kwargs: Any) -> None:
        if not module.dist.is_initialized():
            module.init_distributed()
        original(*args, **kwargs)
